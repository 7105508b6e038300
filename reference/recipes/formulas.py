"""The syntax of the formulas in which a recipe states its arithmetic.

A formula is a Python expression over named values. Each operator is one float32 operation,
rounded to nearest even, in the order written. This module only parses; the reference and the
kernels each give the syntax their own arithmetic.
"""

import ast
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache

from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, unknown_name

# Name: (number of arguments, meaning).
FUNCTIONS = {
    "abs": (1, "magnitude"),
    "min": (2, "the smaller; a NaN operand is dropped"),
    "max": (2, "the larger; a NaN operand is dropped"),
    "clamp": (3, "limits a value to a range; NaN stays NaN"),
    "floor": (1, "rounds down to an integer"),
    "ceil": (1, "rounds up to an integer"),
    "round": (1, "rounds to the nearest integer, ties to even"),
    "pow2_down": (1, "clears the mantissa bits; NaN stays NaN"),
    "pow2_up": (1, "clears the mantissa bits, and raises the exponent field if any was set"),
    "pow2": (1, "2 to an integer power, exactly"),
    "log2": (1, "correctly rounded base-2 logarithm"),
    "rcp": (1, "rcp.approx.ftz.f32: within 1 ulp, subnormals flushed"),
    "div_full": (2, "div.full.f32, Triton's a / b: a * rcp(b), both rescaled if b is extreme"),
    "scalar_div": (2, "torch's tensor / number: a / b on a CPU, a * (1 / b) on CUDA"),
    "flush": (1, "a subnormal becomes a zero of the same sign"),
    "fp16": (1, "rounds to float16"),
    "bf16": (1, "rounds to bfloat16"),
    "narrow": (1, "rounds to x's dtype"),
}
# These have more than one allowed result.
APPROXIMATE_FUNCTIONS = frozenset({"rcp", "div_full", "scalar_div"})
# The functions that round to a 16-bit dtype.
SIXTEEN_BITS = {"fp16": "float16", "bf16": "bfloat16"}
CONSTANTS = {"inf": float("inf"), "nan": float("nan"), "float32_max": (2 - 2.0**-23) * 2.0**127}
LONGEST_FORMULA = 500

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}


@dataclass(frozen=True)
class Operation:
    """An operator's symbol, a function's name, "negate", or "if" (condition, then, else)."""

    name: str
    operands: tuple["Term", ...]


Term = Operation | str | float


@cache
def parse(formula: str) -> Term:
    if len(formula) > LONGEST_FORMULA:
        raise InputError(
            f"a formula has {len(formula)} characters; the limit is {LONGEST_FORMULA}."
        )
    try:
        return _term(ast.parse(formula.strip(), mode="eval").body)
    except SyntaxError as error:
        raise InputError(f"the formula {formula!r} is no expression: {error.msg}.") from None


def _term(node: ast.expr) -> Term:
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.Name(id=name):
            return CONSTANTS.get(name, name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            inner = _term(operand)
            return -inner if isinstance(inner, float) else Operation("negate", (inner,))
        case (
            ast.BinOp(left=left, op=op, right=right)
            | ast.Compare(left=left, ops=[op], comparators=[right])
        ) if type(op) in _OPERATORS:
            return Operation(_OPERATORS[type(op)], (_term(left), _term(right)))
        case ast.IfExp(test=ast.Compare() as test, body=body, orelse=orelse):
            return Operation("if", (_term(test), _term(body), _term(orelse)))
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
            if name not in FUNCTIONS:
                raise unknown_name("function", name, FUNCTIONS)
            if len(arguments) != FUNCTIONS[name][0]:
                raise InputError(
                    f"{ast.unparse(node)}: give {counted(FUNCTIONS[name][0], 'argument')}."
                )
            return Operation(name, tuple(map(_term, arguments)))
    raise InputError(
        f"a formula cannot hold {ast.unparse(node)!r}; use + - * /, `a if x < y else b` "
        f"and {', '.join(FUNCTIONS)}."
    )


@cache
def names_in(formula: str) -> frozenset[str]:
    """The variables and the functions that a formula uses."""

    def walk(term: Term) -> set[str]:
        if isinstance(term, Operation):
            return ({term.name} & set(FUNCTIONS)).union(*map(walk, term.operands))
        return {term} if isinstance(term, str) else set()

    return frozenset(walk(parse(formula)))


def is_approximate(*formulas: str) -> bool:
    return any(names_in(formula) & APPROXIMATE_FUNCTIONS for formula in formulas)


def substituted(formula: str, name: str, replacement: str) -> str:
    return re.sub(rf"\b{name}\b", replacement, formula)


def expanded(formula: str, steps: Mapping[str, str]) -> str:
    """With each named step written out."""
    for name in reversed(list(steps)):
        formula = _rewritten(formula, name, steps[name])
    return formula


def abbreviated(formula: str, steps: Mapping[str, str]) -> str:
    """The inverse of `expanded`."""
    for name, step in steps.items():
        formula = _rewritten(formula, step, name)
    return formula


@cache
def _rewritten(formula: str, part: str, replacement: str) -> str:
    """On the syntax tree, so that parentheses come and go as they must."""
    sought = parse(part)

    class Rewriter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if isinstance(node, ast.expr) and _term(node) == sought:
                return ast.parse(replacement.strip(), mode="eval").body
            return self.generic_visit(node)

    if not names_in(part) <= names_in(formula):
        return formula
    return ast.unparse(Rewriter().visit(ast.parse(formula.strip())))


def check_formula(field: str, formula: object, variables: Collection[str]) -> None:
    if not isinstance(formula, str):
        raise InputError(f"{field} is {formula!r}; give a formula as text.")
    for name in sorted(names_in(formula) - set(FUNCTIONS) - set(variables)):
        raise unknown_name(f"variable in {field}", name, variables)
