"""A recipe's formulas as C++ expressions, over the `Variables` of recipes.cuh."""

import numpy as np

from bitparity.reference.recipes.formulas import FUNCTIONS, Operation, Term

_SPELLINGS = {
    "+": "__fadd_rn({}, {})",
    "-": "__fsub_rn({}, {})",
    "*": "__fmul_rn({}, {})",
    "/": "__fdiv_rn({}, {})",
    "negate": "(-{})",
    "if": "({} ? {} : {})",
    "select": "formula::select({}, {}, {})",
    # `divide` is one of the ways in division.cuh.
    "shared /": "divide({}, {})",
    "rarely if": "(divide.rarely({}) ? {} : {})",
    "usually if": "(!divide.rarely(!{}) ? {} : {})",
}


def expression(term: Term) -> str:
    if not isinstance(term, Operation):
        return f"v.{term}" if isinstance(term, str) else literal(term)
    operands = [expression(operand) for operand in term.operands]
    if term.name == "narrow":
        operands.insert(0, "v")
    if term.name in FUNCTIONS:
        return f"formula::{term.name}({', '.join(operands)})"
    return _SPELLINGS.get(term.name, f"({{}} {term.name} {{}})").format(*operands)


def literal(number: float) -> str:
    with np.errstate(over="ignore"):
        narrowed = np.float32(number)
    if np.isfinite(narrowed):
        return f"{float(narrowed).hex()}f"
    return f"__uint_as_float({int(narrowed.view(np.uint32)):#x}u)"


def with_shared_divisions(formula: Term) -> Term:
    """Marks each quotient of an element by a value of its block, and each rare case."""
    # A formula that is just one such choice reaches the speed of a copy as it is.
    return formula if _rare_choice(formula) else _marked(formula)


def _marked(term: Term) -> Term:
    if not isinstance(term, Operation):
        return term
    operands = tuple(map(_marked, term.operands))
    name = "shared /" if _is_shared_quotient(term) else _rare_choice(term) or term.name
    # Behind a branch, each element would take its own reciprocal.
    return Operation("select" if name == "if" and operands != term.operands else name, operands)


def _rare_choice(term: Term) -> str | None:
    """Where a block chooses between dividing and something cheaper, dividing is rare."""
    if not isinstance(term, Operation) or term.name != "if":
        return None
    condition, first, second = term.operands
    if _varies(condition) or not (_varies(first) and _varies(second)):
        return None
    if _always_divides(first) == _always_divides(second):
        return None
    return "rarely if" if _always_divides(first) else "usually if"


def _is_shared_quotient(term: Operation) -> bool:
    return term.name == "/" and _varies(term.operands[0]) and not _varies(term.operands[1])


def _always_divides(term: Term) -> bool:
    if not isinstance(term, Operation):
        return False
    if term.name == "if":
        return all(map(_always_divides, term.operands[1:]))
    return _is_shared_quotient(term) or any(map(_always_divides, term.operands))


def _varies(term: Term) -> bool:
    return any(map(_varies, term.operands)) if isinstance(term, Operation) else term == "x"
