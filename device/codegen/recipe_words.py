"""A recipe as the words of `AnyRecipe` in interpreter.cuh. Only its fields cross over."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from bitparity.device.codegen import declarations
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import ROUNDINGS, Format
from bitparity.reference.recipes.formulas import Operation, Term, parse
from bitparity.reference.recipes.record import Recipe

# Each of these lists an enum or a struct of the kernels, in its order, as ROUNDINGS does.
_KINDS = ("float", "exponent", "integer", "table")
_SPECIALS = ("ieee", "fn", "fnuz", "none")
_NONFINITE = ("poison", "propagate", "skip", "skip_unless_all", "refuse")
_VARIABLES = (
    *("element_max", "input_max", "input_epsilon", "tensor_amax", "encode_scale", "decode_scale"),
    *("amax", "lowest", "highest", "peak"),
    *("raw_scale", "scale", "scale_code", "zero_point", "factor", "x", "element"),
)
_OPS = (
    *("constant", "variable", "skip", "skip_unless"),
    *("negate", "abs", "floor", "ceil", "round", "pow2", "pow2_down", "pow2_up", "log2", "rcp"),
    *("flush", "fp16", "bf16", "narrow"),
    *("+", "-", "*", "/", "div_full", "scalar_div", "min", "max", "==", "!=", "<", "<=", ">", ">="),
    *("clamp", "stop"),
)
_STACK_DEPTH = 16
_MOST_LEVELS = 256

_Step = tuple[str, int]


@cache
def recipe_words(recipe: Recipe, device: torch.device) -> torch.Tensor:
    """Kept for good, since a captured graph may hold its address."""
    starts: list[int] = []
    steps: list[_Step] = []
    for formula in declarations.formulas_of(recipe).values():
        starts.append(len(steps))
        steps += [*_postfix(parse(formula or "0"), 0), ("stop", 0)]
    words = [
        *(
            word
            for format in declarations.formats_of(recipe).values()
            for word in _format_words(format)
        ),
        declarations.SCALE_RULES.index(declarations.scale_rule_of(recipe)),
        _bits(recipe.scale_min),
        ROUNDINGS.index(recipe.scale_rounding),
        ROUNDINGS.index(recipe.rounding),
        recipe.overflow == "saturate",
        declarations.keeps_lone_sign_bit(recipe),
        recipe.exact,
        _NONFINITE.index(recipe.nonfinite),
        _bits(recipe.amax_limit or 0),
        *starts,
        *(word for op, operand in steps for word in (_OPS.index(op), operand)),
    ]
    return torch.from_numpy(np.array(words, np.int32)).to(device)


def _format_words(format: Format) -> list[int]:
    def filled(words: Sequence[int]) -> list[int]:
        return [*words, *[0] * (_MOST_LEVELS - len(words))]

    return [
        _KINDS.index(format.kind),
        _SPECIALS.index(format.specials),
        format.bits,
        format.mantissa_bits,
        format.bias,
        format.signed,
        len(format.levels),
        *filled([_bits(threshold) for threshold in format.thresholds]),
        *filled([_bits(value) for _, value in sorted(format.levels)]),
        *filled([code for code, _ in format.levels]),
    ]


def _postfix(term: Term, depth: int) -> list[_Step]:
    """`depth` values are already on the stack."""
    if depth >= _STACK_DEPTH:
        raise InputError(
            f"a formula holds over {_STACK_DEPTH} values at once; nest it less deeply."
        )
    if isinstance(term, str):
        return [("variable", _VARIABLES.index(term))]
    if not isinstance(term, Operation):
        return [("constant", _bits(term))]
    if term.name == "if":
        condition, chosen, other = (_postfix(operand, depth) for operand in term.operands)
        return [*condition, ("skip_unless", len(chosen) + 1), *chosen, ("skip", len(other)), *other]
    pushes = (_postfix(operand, depth + place) for place, operand in enumerate(term.operands))
    return [*(step for steps in pushes for step in steps), (term.name, 0)]


def _bits(number: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32))
