"""What `quantize/<recipe>` and `dequantize/<recipe>` have in common."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from bitparity.conformance.core.contract import VALUE_CHECKS, Contract, Reach, Section
from bitparity.conformance.core.options import (
    Flag,
    LayoutName,
    Options,
    Padding,
    choice,
    default_after,
)
from bitparity.conformance.core.plan import narrow
from bitparity.conformance.core.ports import WHOLE, Axis, Port
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.quantize.cases import amax_span
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.base.errors import InputError
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import layout as get_layout
from bitparity.reference.recipes.formulas import FUNCTIONS, abbreviated, names_in
from bitparity.reference.recipes.hadamard import POINTS, with_exact_sums
from bitparity.reference.recipes.quantizer import computed_tensor_scale, out_of_range
from bitparity.reference.recipes.record import Block, Recipe
from bitparity.reference.recipes.table import OPEN_FIELDS, PUBLIC_FIELDS, RECIPES
from bitparity.reference.recipes.table import recipe as get_recipe

MATRIX = ("rows", "cols")
LAYOUT_OPTIONS = {"codes": "code_layout", "scales": "scale_layout"}
# Beyond this, the libraries' own reciprocals overflow; no calibration gives such a scale.
_GIVEN_SCALE_LIMIT = 2.0**100
# The value of an option that is left to the kernel.
_ANY = "any"


def _default_of(field: str, recipe: Recipe) -> Any:
    if recipe.ways and field in OPEN_FIELDS:
        return _ANY
    own = getattr(recipe, field)
    return abbreviated(own, recipe.steps) if field == "scale_rule" else own


def _from_recipe(field: str) -> Any:
    return default_after(lambda own: _default_of(field, RECIPES[own["recipe"]]))


def _plain(value: Any) -> Any:
    """With Python's numbers for NumPy's, which no record can hold."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


class RecipeOptions(Options):
    """A recipe's public fields, and how its outputs are stored.

    Where a contract's subject is no recipe, a subclass gives `recipe` a default of its own, and
    that makes it an option.
    """

    recipe: Annotated[str, choice(RECIPES)] = default_after(lambda own: own["subject"])
    rounding: str = _from_recipe("rounding")
    overflow: str = _from_recipe("overflow")
    axis: int = _from_recipe("axis")
    block: Block = _from_recipe("block")
    ragged: bool = _from_recipe("ragged")
    scale_rule: str = _from_recipe("scale_rule")
    amax_min: float | str = _from_recipe("amax_min")
    amax_max: float | None = _from_recipe("amax_max")
    scale_min: float | str = _from_recipe("scale_min")
    nonfinite: str = _from_recipe("nonfinite")
    nan_becomes: str = _from_recipe("nan_becomes")
    negative_zero: bool = _from_recipe("negative_zero")
    code_layout: LayoutName = default_after(
        lambda own: "nibbles" if RECIPES[own["recipe"]].element_type.bits == 4 else "row_major"
    )
    scale_layout: LayoutName = "row_major"
    padding: Padding = "zero"
    experts: Flag = False

    @pydantic.field_validator(*PUBLIC_FIELDS, mode="plain")
    @classmethod
    def _as_the_recipe_takes_it(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        field, base = str(info.field_name), get_recipe(info.data.get("recipe", ""))
        default = _default_of(field, base)
        value = _plain(value)
        if value == default == _ANY:
            return default
        read = getattr(get_recipe(base, **{field: value}), field)
        return default if default != _ANY and read == getattr(base, field) else read

    def inapplicable(self) -> Collection[str]:
        return ["recipe"] if self.subject in RECIPES else []

    def chosen_recipe(self) -> Recipe:
        """The recipe with these options. It must suit a matrix, and the layouts must suit it."""
        fields = {name: value for name, value in self.changed().items() if name in PUBLIC_FIELDS}
        recipe = get_recipe(self.recipe, **fields)
        formats = {"code_layout": recipe.element_type, "scale_layout": recipe.scale_type}
        for option, format in formats.items():
            layout = get_layout(getattr(self, option))
            if layout.bits not in (None, format.bits):
                held = f"{layout.bits}-bit fields, but {format.name} has {format.bits} bits"
            elif not layout.holds(format):
                held = f"{layout.format.name} codes, not {format.name}"
            else:
                continue
            raise InputError(
                f"{option} is {layout.name!r}, which holds {held}; choose another layout."
            )
        if recipe.axis not in (-2, -1, 0, 1):
            raise InputError(f"axis is {recipe.axis}; a contract's matrices have axes 0 and 1.")
        return _counted_from_the_end(recipe)


def _counted_from_the_end(recipe: Recipe) -> Recipe:
    """So that its axis is the same with experts as without."""
    return replace(recipe, axis=recipe.axis - 2) if recipe.axis >= 0 else recipe


@dataclass(frozen=True, kw_only=True)
class BlockScaled(Contract):
    """`recipe` is at first that of the options. A suspect or a kernel's way may replace it."""

    options: RecipeOptions
    recipe: Recipe

    value_checks = VALUE_CHECKS

    @classmethod
    def of(cls, name: str, options: RecipeOptions) -> Self:
        return cls(name=name, options=options, recipe=options.chosen_recipe())

    def following(self, recipe: Recipe) -> Self:
        return replace(self, recipe=_counted_from_the_end(recipe))

    def with_fields(self, **fields: Any) -> Self:
        return self.following(replace(self.recipe, **fields))

    @cached_property
    def code_layout(self) -> Layout:
        return get_layout(self.options.code_layout)

    @cached_property
    def scale_layout(self) -> Layout:
        return get_layout(self.options.scale_layout)

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale. Either may be `WHOLE`."""
        block = self.recipe.block
        if isinstance(block, tuple):
            return block
        length = WHOLE if isinstance(block, str) else block
        across = WHOLE if block == "tensor" else 1
        return (across, length) if self.recipe.axis == -1 else (length, across)

    @property
    def dims(self) -> dict[str, int]:
        """What rows and columns must be multiples of, for the blocks and for both layouts."""
        dims = {}
        for axis, dim in enumerate(MATRIX):
            block = 1 if self.block[axis] == WHOLE else self.block[axis]
            scales = self.scale_layout.shape_multiple
            dims[dim] = math.lcm(
                1 if self.recipe.ragged else block,
                self.code_layout.shape_multiple[axis],
                1 if scales == (1, 1) else scales[axis] * block,
                POINTS if dim == "cols" and self.recipe.hadamard_signs is not None else 1,
            )
        return dims

    def stored_ports(self) -> tuple[Port, ...]:
        """The codes, and the scales and zero points if the recipe has them."""
        formats, padding = dict(self.recipe.stored_formats), self.options.padding
        element, grid = formats.pop("codes"), tuple(map(Axis, MATRIX, self.block))
        per_block = (
            Port(name, grid, format, layout=self.scale_layout, padding=padding, holds_codes=True)
            for name, format in formats.items()
        )
        codes = Port("codes", MATRIX, element, layout=self.code_layout, padding=padding)
        return replace(codes, passes_codes=True), *per_block

    @property
    def rows_are_tokens(self) -> bool:
        along_rows = self.recipe.axis == -1 and not isinstance(self.recipe.block, tuple)
        return along_rows and self.code_layout.keeps_rows

    @property
    def reach(self) -> Reach:
        spans_rows = self.block[0] == WHOLE and not self.recipe.static
        rows_lead = self.code_layout.rows_lead and self.scale_layout.rows_lead
        return Reach(
            band=math.lcm(self.dims["rows"], 1 if self.block[0] == WHOLE else self.block[0]),
            whole_rows=self.block == (1, WHOLE),
            all_rows=spans_rows,
            batch_invariant=not spans_rows,
            can_repeat_rows=self.options.experts or (rows_lead and not spans_rows),
        )

    @property
    def is_separable(self) -> bool:
        return not self.reach.all_rows

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return amax_span(self.recipe, dtype)

    def admissible(self, x: Array) -> Array:
        """`x` with the values that the recipe refuses replaced by small ones.

        Ahead of a Hadamard transform it also drops the bits that would show the order of the sum.
        """
        if self.recipe.hadamard_signs is not None:
            x = with_exact_sums(x)
        refused = out_of_range(x, self.recipe)
        return np.where(refused, narrow(0.75, x.dtype), x) if refused.any() else x

    def siblings(self) -> list[Recipe]:
        """The libraries' other recipes with outputs of the same shapes and types, exact first."""

        def outputs(each: Recipe) -> tuple[object, ...]:
            return each.stored_formats, each.block, each.axis % 2, each.rounding == "stochastic"

        own = self.recipe
        others = (each for each in RECIPES.values() if each.name != own.name and not each.ways)
        alike = (each for each in others if outputs(each) == outputs(own))
        return sorted(alike, key=lambda each: each.approximate)

    def closing_sections(self, *formulas: str) -> list[Section]:
        """What `explain` ends with. It defines the functions that these formulas use."""
        recipe, used = self.recipe, set().union(*map(names_in, formulas))
        layouts = dict.fromkeys((self.code_layout, self.scale_layout))
        functions = [f"{name}: {text}" for name, (_, text) in FUNCTIONS.items() if name in used]
        return [
            ("Functions", functions),
            ("Formats", list(map(wording.format_facts, (recipe.element_type, recipe.scale_type)))),
            ("Layouts", [fact for layout in layouts for fact in wording.layout_facts(layout)]),
            ("Oddities", list(recipe.notes)),
            ("Source", [recipe.source]),
            ("Version", [recipe.version]),
            ("Evidence", [recipe.evidence]),
        ]


def calibrated_scale(x: Array, recipe: Recipe) -> Array:
    """The tensor-wide scale that a calibration on `x` would give."""
    finite = np.where(np.isfinite(x), x, np.zeros((), x.dtype))
    scale = computed_tensor_scale(finite, recipe)[1]
    return np.asarray(np.clip(scale, 1 / _GIVEN_SCALE_LIMIT, _GIVEN_SCALE_LIMIT), np.float32)
