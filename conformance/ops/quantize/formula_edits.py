"""Suspects at every step of a recipe's formulas: another constant, rounding or operator."""

import ast
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from bitparity.conformance.core.suspect import Clues, Suspect
from bitparity.conformance.judging.solving import HUGE, TINY, Solved, Unknown, spelling
from bitparity.conformance.ops.quantize.block_scaled import BlockScaled
from bitparity.reference.base.errors import InputError
from bitparity.reference.recipes.arithmetic import POWER_OF_TWO_RULES
from bitparity.reference.recipes.formulas import CONSTANTS, FUNCTIONS, SIXTEEN_BITS, abbreviated

QUANTIZING = ("tensor_scale_rule", "amax_rule", "scale_rule", "zero_point_rule", "factor", "scaled")
# What each formula gives.
_RESULTS = {
    "tensor_scale_rule": "the tensor's scale",
    "amax_rule": "amax",
    "scale_rule": "the scale",
    "zero_point_rule": "the zero point",
    "factor": "the factor that scales the elements",
    "scaled": "the scaled value",
    "decoder": "the result",
}
_ROUNDED_IDS = {
    "amax_rule": "amax-in",
    "scale_rule": "scale-in",
    "scale": "scale-in",
    "scaled": "scaled-through",
    "decoder": "result-through",
}
_ALIKE = (("floor", "round", "ceil"), ("pow2_down", "pow2_up"), ("min", "max"))
_OPPOSITES: dict[type, ast.operator] = {
    ast.Add: ast.Sub(),
    ast.Sub: ast.Add(),
    ast.Mult: ast.Div(),
    ast.Div: ast.Mult(),
}


class Formulas:
    """Some of a contract's formulas, by field. An edit is made wherever its part stands in them."""

    def __init__(self, contract: BlockScaled, fields: tuple[str, ...]) -> None:
        self.contract, self.recipe = contract, contract.recipe
        own = {field: getattr(contract.recipe, field) for field in fields}
        self.formulas = {
            field: ast.unparse(_tree(formula))
            for field, formula in own.items()
            if formula and formula not in POWER_OF_TWO_RULES
        }

    def suspects(self, clues: Clues) -> Iterator[Suspect]:
        # If ordinary values pass, another operator could stand only in the case for zero or inf,
        # which a kernel that lacks that case would be blamed for.
        plain = list(clues.ordinary)
        passes = plain and not any(each.mismatches for each in plain)
        for edit in (*self._roundings(), *(() if passes else self._other_operators())):
            # A formula may have grown too long, or take a function that its field may not.
            with suppress(InputError):
                yield edit()

    def _edited(self, cause: str, text: str, aspect: str, formulas: dict[str, str]) -> Suspect:
        return Suspect(cause, aspect, text, self.contract.with_fields(steps={}, **formulas))

    def _everywhere(self, part: str, replacement: str) -> dict[str, str]:
        changed = {field: _replaced(f, part, replacement) for field, f in self.formulas.items()}
        return {field: each for field, each in changed.items() if each != self.formulas[field]}

    def _parts(self) -> dict[str, ast.expr]:
        """Each step and variable once, by its text."""
        parts = (part for formula in self.formulas.values() for part in _values_in(_tree(formula)))
        return {ast.unparse(part): part for part in parts}

    def _shown(self, part: str) -> tuple[str, str]:
        """For an id, and for a text."""
        short = abbreviated(part, self.recipe.steps)
        return short.replace(" ", "").replace("+", "_plus_"), f"`{short}`"

    def _roundings(self) -> Iterator[Callable[[], Suspect]]:
        steps = [
            (f, field.removesuffix("_rule"), _RESULTS[field], field)
            for field, f in self.formulas.items()
        ]
        steps.reverse()
        inner = (
            p
            for p, tree in self._parts().items()
            if _number(tree) is None and p not in ("x", "element")
        )
        steps += [
            (part, *self._shown(part), "")
            for part in inner
            if part not in {*self.formulas.values(), "factor", "element_max"}
        ]
        for part, name, what, field in steps:
            start = _ROUNDED_IDS.get(field or part, f"{name}-in")
            ways = {
                f: (f"{start}-{dtype}", f"is rounded to {dtype}")
                for f, dtype in SIXTEEN_BITS.items()
            }
            ways["narrow"] = f"{start}-input-dtype", "is rounded to the input's dtype"
            ways["flush"] = (
                ("flushed-results" if field == "decoder" else f"{name}-flushed"),
                "is flushed to zero where it is subnormal in float32",
            )
            for function, (cause, how) in ways.items():
                wrapped = f"{function}({part})"
                formulas = {field: wrapped} if field else self._everywhere(part, wrapped)
                text = f"{what} {how}"
                if field == "scaled" and function != "flush":
                    text = f"it rounds twice: {text.replace(' is ', ' is first ')}"
                yield partial(self._edited, cause, text, field or name, formulas)

    def _other_operators(self) -> Iterator[Callable[[], Suspect]]:
        for part, tree in self._parts().items():
            for other in map(ast.unparse, _variants(tree)):
                (old, was), (new, now) = self._shown(part), self._shown(other)
                formulas = self._everywhere(part, other)
                field = next(iter(formulas))
                cause = f"{field.removesuffix('_rule')}:{new}-for-{old}"
                text = f"{_RESULTS[field]} has {now} in place of {was}"
                yield partial(self._edited, cause, text, field, formulas)

    def unknowns(self) -> Iterator[Unknown]:
        """The limit first, which is a constant of several formulas and of the cast."""
        limit = self.recipe.limit or self.recipe.element_type.max_value
        numbers = {part: _number(tree) for part, tree in self._parts().items()}
        limits = [part for part in numbers if part == "element_max" or numbers[part] == limit]
        if limits and "scaled" in self.formulas:
            yield Unknown(limit, partial(self._with_limit, limits, limit, True))
            yield Unknown(limit, partial(self._with_limit, limits, limit, False))
        for part, number in numbers.items():
            if number and part not in limits and number != 1 and TINY < abs(number) < HUGE:
                yield Unknown(abs(number), partial(self._with_constant, part, number))

    def _with_limit(self, parts: list[str], own: float, clamps: bool, new: Solved) -> Suspect:
        formulas = dict(self.formulas)
        for part in parts:
            formulas = {field: _replaced(f, part, repr(new.value)) for field, f in formulas.items()}
        clamp = {"limit": new.value} if clamps else {}
        text = f"it scales amax to {new.words}, not to {own:g}"
        changed = self.contract.with_fields(steps={}, **formulas, **clamp)
        return Suspect(f"limit={new.spelt}", "limit", text, changed)

    def _with_constant(self, part: str, own: float, new: Solved) -> Suspect:
        sign = "-" * (own < 0)
        formulas = self._everywhere(part, f"{sign}{new.value!r}")
        field = next(iter(formulas), "scale_rule")
        text = f"{_RESULTS[field]} has {sign}{new.words} in place of {spelling(own)}"
        return self._edited(f"{sign}{new.spelt}-for-{spelling(own)}", text, field, formulas)


def _tree(formula: str) -> ast.expr:
    return ast.parse(formula.strip(), mode="eval").body


def _number(tree: ast.expr) -> float | None:
    if isinstance(tree, ast.Name):
        return CONSTANTS.get(tree.id)
    with suppress(ValueError):
        return float(ast.literal_eval(tree))
    return None


def _values_in(tree: ast.expr) -> Iterator[ast.expr]:
    """The parts whose values go into its result. A condition only chooses among those."""
    if isinstance(tree, ast.IfExp):
        yield from (*_values_in(tree.body), *_values_in(tree.orelse))
        return
    yield tree
    inner = tree.args if isinstance(tree, ast.Call) else ast.iter_child_nodes(tree)
    for part in inner if _number(tree) is None else ():
        if isinstance(part, ast.expr):
            yield from _values_in(part)


def _variants(tree: ast.expr) -> Iterator[ast.expr]:
    """With a like operator, with the operands swapped, or with only one of them."""
    if isinstance(tree, ast.BinOp):
        yield ast.BinOp(tree.left, _OPPOSITES[type(tree.op)], tree.right)
        if isinstance(tree.op, ast.Sub | ast.Div):
            yield ast.BinOp(tree.right, tree.op, tree.left)
        yield from (each for each in (tree.left, tree.right) if _number(each) is None)
    elif isinstance(tree, ast.Call) and (name := ast.unparse(tree.func)) in FUNCTIONS:
        others = (each for group in _ALIKE if name in group for each in group if each != name)
        yield from (ast.Call(ast.Name(each), tree.args, []) for each in others)
        yield tree.args[0]


def _replaced(formula: str, part: str, replacement: str) -> str:
    class Replacer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            is_part = isinstance(node, ast.expr) and ast.unparse(node) == part
            return _tree(replacement) if is_part else self.generic_visit(node)

    return ast.unparse(Replacer().visit(_tree(formula))) if part in formula else formula
