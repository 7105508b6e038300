"""The record of everything that decides a quantiser's bits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal

from bitparity.reference.base.errors import InputError, flag, one_of, unknown_name, whole_number
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.casts import overflow_rule, rounding_rule
from bitparity.reference.formats.table import DETERMINISTIC_ROUNDINGS, OVERFLOWS, Format, get_format
from bitparity.reference.recipes.arithmetic import POWER_OF_TWO_RULES
from bitparity.reference.recipes.formulas import (
    APPROXIMATE_FUNCTIONS,
    check_formula,
    expanded,
    names_in,
)

Block = int | tuple[int, int] | Literal["axis", "tensor"]

NONFINITE_RULES = {
    "poison": "a block with NaN or inf gets a NaN scale and zero codes",
    "propagate": "a NaN makes the block's amax NaN; inf counts as a magnitude",
    "skip": "amax ignores NaN, and is 0 if all are NaN; inf counts as a magnitude",
    "skip_unless_all": "amax ignores NaN, and is NaN if all are; inf counts as a magnitude",
    "refuse": "NaN and inf are refused with an error",
}
# What a NaN is turned into just before the cast: a sentence, and a formula for the scaled value.
NAN_RESULTS = {
    "nan": ("a NaN stays NaN", "{value}"),
    "highest": ("a NaN becomes the highest value", "max(min({value}, {limit}), -{limit})"),
    "lowest": ("a NaN becomes the lowest value", "min(max({value}, -{limit}), {limit})"),
    "zero": ("a NaN becomes zero", "({value}) if ({value}) >= -inf else 0"),
}
OPEN_CASES = {
    "zero_block": "an all-zero block may have any finite scale",
    "nonfinite": "a NaN must decode to NaN and an inf to a non-finite or saturated value, "
    "and the rest of such a block is free",
    "zero_tensor": "with a computed tensor scale, an all-zero tensor need only decode to zeros",
    "zero_scale": "under a scale of zero, any finite codes and any zero point will do",
    "infinite_scale": "under a scale that decodes everything to inf or NaN, the rest is free",
    "undefined_cast": "where the scaled value is NaN or inf, the code is free",
    "zero_sign": "a zero may decode with either sign",
}
# The largest finite value of x's dtype, and its step at 1.
INPUT_CONSTANTS = ("input_max", "input_epsilon")
TENSOR_SCALES = ("encode_scale", "decode_scale")
TENSOR_VARIABLES = (*TENSOR_SCALES, "tensor_amax")
# `peak` is the block's first element of largest magnitude, with its sign.
BLOCK_STATISTICS = ("amax", "lowest", "highest", "peak")
_EXACT_FORMULAS = ("tensor_scale_rule", "amax_rule", "zero_point_rule", "decoder")
_FORMULAS = (*_EXACT_FORMULAS, "scale_rule", "factor", "scaled")


@dataclass(frozen=True, kw_only=True)
class Ways:
    """The sound float32 evaluations of a family, a recipe that copies no library; exact ones first.

    A scaling is a `factor` and a `scaled`. `largest_floor` is an amax, under a tensor-wide scale
    of 1. `fixed` names the fields that are no longer for the kernel to choose.
    """

    scale_rules: tuple[str, ...]
    scalings: tuple[tuple[str, str], ...]
    tensor_scale_rules: tuple[str, ...] = ()
    largest_floor: float
    fixed: frozenset[str] = frozenset()

    # In each `scaled`, before what holds where the factor is zero, inf or NaN.
    GUARD: ClassVar[str] = " if factor / factor == 1 else "

    @property
    def count(self) -> int:
        return len(self.scale_rules) * len(self.scalings) * max(len(self.tensor_scale_rules), 1)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A quantiser and its decoder. docs/recipes.md describes each field.

    For each block, in this order, each step seeing the values of those before it:

        amax       = min(max(amax_rule, amax_min), amax_max), from the block's own amax
        raw_scale  = max(scale_rule, scale_min)
        scale      = raw_scale rounded to scale_format; scale_code is its code
        zero_point = zero_point_rule rounded to zero_point_format
        factor     = factor
        code       = scaled, within limit and with NaN as nan_becomes says, rounded to element
    """

    name: str
    element: str
    scale_format: str
    block: Block
    axis: int = -1
    ragged: bool = False
    hadamard_signs: int | None = None

    # Names for parts of the formulas below, which are stored with each of them written out.
    steps: Mapping[str, str] = field(default_factory=dict, hash=False)
    amax_rule: str = "amax"
    amax_min: float = 0.0
    amax_max: float | None = None
    scale_rule: str
    scale_min: float = 0.0
    scale_rounding: str = "nearest_even"
    zero_point_rule: str | None = None
    zero_point_format: str | None = None
    factor: str = "1 / scale"
    scaled: str = "x * factor"
    limit: float | None = None
    nan_becomes: str = "nan"
    rounding: str = "nearest_even"
    overflow: str = "saturate"
    negative_zero: bool = True
    exact: bool = False

    tensor_scale: str | None = None
    tensor_scale_rule: str | None = None
    static: bool = False
    decoder: str = "element * scale"

    nonfinite: str = "propagate"
    amax_limit: float | None = None
    open_cases: tuple[str, ...] = ()
    ways: Ways | None = None

    source: str = "declared by its user"
    version: str = ""
    evidence: Evidence = Evidence.DECLARED
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._check_block()
        rounding_rule(self.element_type, self.rounding)
        one_of("scale_rounding", self.scale_rounding, DETERMINISTIC_ROUNDINGS)
        overflow_rule(self.element_type, one_of("overflow", self.overflow, OVERFLOWS))
        one_of("nonfinite", self.nonfinite, NONFINITE_RULES)
        one_of("nan_becomes", self.nan_becomes, NAN_RESULTS)
        flag("negative_zero", self.negative_zero)
        flag("ragged", self.ragged)
        get_format(self.scale_format)
        for case in self.open_cases:
            one_of("open case", case, OPEN_CASES)
        sizes = {"amax_min": self.amax_min, "scale_min": self.scale_min, "limit": self.limit or 0}
        for name, size in sizes.items():
            if not isinstance(size, int | float) or not 0 <= size < float("inf"):
                raise InputError(f"{name} is {size!r}; give a finite number, 0 or more.")
        most = self.amax_max
        is_bound = type(most) in (int, float) and self.amax_min < (most or 0) < float("inf")
        if most is not None and (self.static or not is_bound):
            wanted = (
                "a static recipe has no amax"
                if self.static
                else "give a finite number above amax_min"
            )
            raise InputError(f"amax_max is {most!r}; {wanted}.")
        if self.hadamard_signs is not None:
            whole_number("hadamard_signs", self.hadamard_signs, 0, 0xFFFF)
        if flag("static", self.static) and (self.tensor_scale is None or self.block != "tensor"):
            raise InputError(
                f"block is {self.block!r} and tensor_scale is {self.tensor_scale!r}, but a static "
                "recipe needs block='tensor' and a tensor_scale."
            )
        self._expand_steps()
        self._check_formulas()

    def _expand_steps(self) -> None:
        for place, (name, step) in enumerate(self.steps.items()):
            if not name.isidentifier() or not isinstance(step, str):
                raise InputError(
                    f"steps has {name!r}: {step!r}; give a name and a formula as text."
                )
            if later := names_in(step) & {*list(self.steps)[place:]}:
                raise InputError(f"the step {name} uses {min(later)}, which is no earlier step.")
        for name in _FORMULAS if self.steps else ():
            if isinstance(formula := getattr(self, name), str):
                object.__setattr__(self, name, expanded(formula, self.steps))

    def _check_block(self) -> None:
        whole_number("axis", self.axis, -64, 63)
        if isinstance(self.block, str):
            one_of("block", self.block, ("axis", "tensor"))
        elif isinstance(self.block, tuple) and len(self.block) == 2:
            for size in self.block:
                whole_number("block", size, 1)
        else:
            whole_number("block", self.block, 1)

    def _check_formulas(self) -> None:
        known = ["element_max", *INPUT_CONSTANTS]
        if self.tensor_scale is not None:
            check_formula("tensor_scale_rule", self.tensor_scale_rule, [*known, "tensor_amax"])
            known.append(one_of("tensor_scale", self.tensor_scale, TENSOR_SCALES))
        stored = ["scale", "scale_code"]
        known += BLOCK_STATISTICS
        check_formula("amax_rule", self.amax_rule, known)
        if str(self.scale_rule) not in POWER_OF_TWO_RULES:
            if str(self.scale_rule).isidentifier() and self.scale_rule not in known:
                raise unknown_name("scale_rule", self.scale_rule, POWER_OF_TWO_RULES)
            check_formula("scale_rule", self.scale_rule, known)
        known += ["raw_scale", *stored]
        if self.zero_point_rule is not None:
            get_format(self.zero_point_format)
            check_formula("zero_point_rule", self.zero_point_rule, known)
            known.append("zero_point")
            stored.append("zero_point")
        elif self.zero_point_format is not None:
            raise InputError(
                f"zero_point_format is {self.zero_point_format!r}, but there is no "
                "zero_point_rule; give both or neither."
            )
        check_formula("factor", self.factor, known)
        check_formula("scaled", self.scaled, [*known, "factor", "x"])
        decodes_with = [
            *([] if self.static else stored),
            *(TENSOR_VARIABLES if self.tensor_scale else ()),
        ]
        check_formula("decoder", self.decoder, ["element", "element_max", *decodes_with])
        if "narrow" in names_in(self.decoder):
            raise InputError("decoder uses narrow, but a decoder has no x; use fp16 or bf16.")
        for exact in _EXACT_FORMULAS:
            for name in names_in(getattr(self, exact) or "0") & APPROXIMATE_FUNCTIONS:
                raise InputError(f"{exact} uses {name}; only scale_rule, factor and scaled may.")

    @cached_property
    def element_type(self) -> Format:
        return get_format(self.element)

    @cached_property
    def scale_type(self) -> Format:
        return get_format(self.scale_format)

    @cached_property
    def stored_formats(self) -> dict[str, Format]:
        """The arrays that it stores, by their names in `Quantized`."""
        scales = None if self.static else self.scale_format
        names = {"codes": self.element, "scales": scales, "zero_points": self.zero_point_format}
        return {array: get_format(name) for array, name in names.items() if name}

    @cached_property
    def amax_formula(self) -> str:
        """`amax_rule` with the floor, and any upper bound."""
        formula = self.amax_rule
        if self.amax_min:
            floored = "max({}, {!r})" if self.nonfinite == "skip" else "clamp({}, {!r}, inf)"
            formula = floored.format(formula, self.amax_min)
        if self.amax_max:
            # A kernel whose amax drops NaN bounds it with the same kind of instruction.
            bounded = "min({}, {!r})" if "skip" in self.nonfinite else "clamp({}, 0, {!r})"
            formula = bounded.format(formula, self.amax_max)
        return formula

    @cached_property
    def element_formula(self) -> str:
        return self.limited(self.scaled)

    def limited(self, value: str) -> str:
        """The formula for a scaled value, with the limit and the rule for NaN."""
        limit = f"{self.limit or self.element_type.max_value:.9g}"
        if self.limit and self.nan_becomes in ("nan", "zero"):
            value = f"clamp({value}, -{limit}, {limit})"
        return NAN_RESULTS[self.nan_becomes][1].format(value=value, limit=limit)

    @cached_property
    def quantizer_names(self) -> frozenset[str]:
        """The variables and functions that quantising uses."""
        formulas = (self.scale_rule, self.zero_point_rule or "0", self.factor, self.scaled)
        return frozenset().union(*map(names_in, (self.amax_rule, *formulas)))

    @property
    def title(self) -> str:
        return f"{self.name} ({self.version})" if self.version else self.name

    @property
    def approximate(self) -> bool:
        return bool(APPROXIMATE_FUNCTIONS & self.quantizer_names)

    @property
    def depends_on_dtype(self) -> bool:
        """Whether the same values may give other bits when they come in another dtype."""
        names = self.quantizer_names | names_in(self.tensor_scale_rule or "0")
        return not names.isdisjoint({"narrow", *INPUT_CONSTANTS})

    @property
    def full_range(self) -> float:
        """The largest magnitude that it holds under a tensor-wide scale of 1."""
        return self.element_type.max_value * (1 if self.static else self.scale_type.max_value)

    @property
    def decoder_argument(self) -> str | None:
        """The tensor-wide value that the decoder takes, if any."""
        return next((name for name in TENSOR_VARIABLES if name in names_in(self.decoder)), None)
