"""What `quantize/<recipe>` and `dequantize/<recipe>` have in common."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitparity.conformance.core.contract import Reach, Section
from bitparity.conformance.core.legacy import Contract, Port
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.plan import Inputs, narrow
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.inputs.blocks import amax_span
from bitparity.conformance.ops import wording
from bitparity.reference.base.arrays import Array, DType, Shape
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import get_format
from bitparity.reference.layouts.record import Layout
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.formulas import FUNCTIONS, names_in
from bitparity.reference.recipes.hadamard import POINTS, with_exact_sums
from bitparity.reference.recipes.quantized import as_tensor_wide
from bitparity.reference.recipes.quantizer import computed_tensor_scale, out_of_range
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import OPEN_FIELDS, PUBLIC_FIELDS
from bitparity.reference.recipes.table import recipe as get_recipe

# Beyond this, the libraries' own reciprocals overflow; no calibration gives such a scale.
_GIVEN_SCALE_LIMIT = 2.0**100
_ANY = "any"


def counted_from_the_end(recipe: Recipe) -> Recipe:
    """So that its axis is the same with experts as without."""
    return replace(recipe, axis=recipe.axis - 2) if recipe.axis >= 0 else recipe


@dataclass(frozen=True, kw_only=True)
class BlockScaled(Contract):
    recipe: Recipe
    code_layout: Layout
    scale_layout: Layout
    padding: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "recipe", counted_from_the_end(self.recipe))

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        base = get_recipe(subject)

        def take(field: str) -> Any:
            default = _ANY if base.ways and field in OPEN_FIELDS else getattr(base, field)

            def read(value: Any) -> Any:
                is_open = default == value == _ANY
                return _ANY if is_open else getattr(get_recipe(base, **{field: value}), field)

            return options.take(field, default, read)

        taken = {field: take(field) for field in PUBLIC_FIELDS}
        recipe = get_recipe(base, **{field: v for field, v in taken.items() if v != _ANY})
        element = recipe.element_type
        fields = {
            "recipe": recipe,
            "code_layout": options.layout(
                "code_layout", "nibbles" if element.bits == 4 else "row_major"
            ),
            "scale_layout": options.layout("scale_layout", "row_major"),
            "padding": options.padding(),
            "experts": options.flag("experts"),
        }
        for option, format in (("code_layout", element), ("scale_layout", recipe.scale_type)):
            layout = fields[option]
            if isinstance(layout, Layout) and layout.bits not in (None, format.bits):
                raise InputError(
                    f"{option} is {layout.name!r}, which holds {layout.bits}-bit fields, but "
                    f"{format.name} has {format.bits} bits; choose another layout."
                )
            if isinstance(layout, Layout) and not layout.holds(format):
                raise InputError(
                    f"{option} is {layout.name!r}, which holds {layout.format.name} codes, not "
                    f"{format.name}; choose another layout."
                )
        if recipe.axis not in (-2, -1, 0, 1):
            raise InputError(f"axis is {recipe.axis}; a contract's matrices have axes 0 and 1.")
        return fields

    @property
    def _cell(self) -> list[int]:
        """The rows and columns of a block, or 1 where it spans the axis."""
        block = self.recipe.block
        cell = [1, 1]
        if isinstance(block, tuple):
            cell = list(block)
        elif isinstance(block, int):
            cell[self.recipe.axis] = block
        return cell

    @property
    def grain(self) -> tuple[int, int]:
        cell = self._cell
        grain = [1, 1] if self.recipe.ragged else list(cell)
        if self.recipe.hadamard_signs is not None:
            grain[1] = math.lcm(grain[1], POINTS)
        for layout, unit in ((self.code_layout, [1, 1]), (self.scale_layout, cell)):
            if layout.shape_multiple != (1, 1):
                grain = [
                    math.lcm(g, t * u)
                    for g, t, u in zip(grain, layout.shape_multiple, unit, strict=True)
                ]
        return grain[0], grain[1]

    @property
    def rows_are_independent(self) -> bool:
        if self.recipe.static:
            return True
        return self.recipe.block != "tensor" and (self.recipe.block, self.recipe.axis) != (
            "axis",
            -2,
        )

    @property
    def old_reach(self) -> Reach:
        return Reach(
            band=math.lcm(self._cell[0], self.grain[0]),
            whole_rows=(self.recipe.block, self.recipe.axis) == ("axis", -1),
            all_rows=not self.rows_are_independent,
        )

    @property
    def rows_are_tokens(self) -> bool:
        along_rows = self.recipe.axis == -1 and not isinstance(self.recipe.block, tuple)
        return along_rows and self.code_layout.keeps_rows and not self.experts

    @property
    def stacks(self) -> bool:
        layouts_stack = self.code_layout.rows_lead and self.scale_layout.rows_lead
        return self.experts or (self.rows_are_independent and layouts_stack)

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return amax_span(self.recipe, dtype)

    def shape_text(self, inner: str = "rows, cols") -> str:
        return f"[experts, {inner}]" if self.experts else f"[{inner}]"

    def stored_ports(self) -> tuple[Port, ...]:
        recipe, block = self.recipe, self.recipe.block
        extents = ["rows", "cols"]
        if isinstance(block, tuple):
            extents = [f"{name} / {size}" for name, size in zip(extents, block, strict=True)]
        elif block == "tensor":
            extents = ["1", "1"]
        else:
            extents[recipe.axis] = "1" if block == "axis" else f"{extents[recipe.axis]} / {block}"
        grid = self.shape_text(", ".join(extents))
        ports = [
            Port(
                "codes",
                wording.stored_text(recipe.element_type, self.shape_text(), self.code_layout),
            ),
        ]
        if not recipe.static:
            ports.append(
                Port("scales", wording.stored_text(recipe.scale_type, grid, self.scale_layout))
            )
        if recipe.zero_point_format:
            stored = wording.stored_text(
                get_format(recipe.zero_point_format), grid, self.scale_layout
            )
            ports.append(Port("zero_points", stored))
        return tuple(ports)

    def tensor_wide_port(self, name: str) -> Port:
        return Port(name, "float32 [experts]" if self.experts else "0-d float32")

    def read_tensor_wide(self, name: str, given: Array, shape: Shape) -> Inputs:
        return {name: np.broadcast_to(as_tensor_wide(name, given, shape), shape[:-2]).copy()}

    def stored(self, shape: Shape) -> dict[str, Storage]:
        recipe = self.recipe
        grid = Blocking.of(recipe, shape).grid
        # Where a block spans an axis, the signature shows one scale along it, even if it is empty.
        spanned = {"tensor": (-2, -1), "axis": (recipe.axis,)}.get(str(recipe.block), ())
        shown = tuple(1 if axis - len(grid) in spanned else n for axis, n in enumerate(grid))
        per_block = {} if recipe.static else {"scales": recipe.scale_type}
        if recipe.zero_point_format:
            per_block["zero_points"] = get_format(recipe.zero_point_format)
        return {
            "codes": Storage(recipe.element_type, shape, self.code_layout, self.padding),
            **{
                name: Storage(
                    format,
                    grid,
                    self.scale_layout,
                    self.padding,
                    of_values=format.bits > 8,
                    shown=None if shown == grid else shown,
                )
                for name, format in per_block.items()
            },
        }

    def admissible(self, x: Array) -> Array:
        """`x` with the values that the recipe refuses replaced by small ones.

        Ahead of a Hadamard transform it also drops the bits that would show the order of the sum.
        """
        if self.recipe.hadamard_signs is not None:
            x = with_exact_sums(x)
        refused = out_of_range(x, self.recipe)
        return np.where(refused, narrow(0.75, x.dtype), x) if refused.any() else x

    @property
    def nominal(self) -> Recipe:
        """The recipe at which inputs are aimed, whatever has been learnt of a kernel."""
        return self.recipe

    def calibrated_scale(self, x: Array) -> Array:
        """The tensor-wide scale that a calibration on `x` would give."""
        finite = np.where(np.isfinite(x), x, np.zeros((), x.dtype))
        scale = computed_tensor_scale(finite, self.nominal)[1]
        return np.asarray(np.clip(scale, 1 / _GIVEN_SCALE_LIMIT, _GIVEN_SCALE_LIMIT), np.float32)

    def closing_sections(self, *formulas: str) -> list[Section]:
        used = set().union(*map(names_in, formulas))
        functions = [
            f"{name}: {meaning}" for name, (_, meaning) in FUNCTIONS.items() if name in used
        ]
        layouts = dict.fromkeys((self.code_layout, self.scale_layout))
        return [
            ("Functions", functions),
            (
                "Formats",
                [
                    wording.format_facts(f)
                    for f in (self.recipe.element_type, self.recipe.scale_type)
                ],
            ),
            ("Layouts", [fact for layout in layouts for fact in wording.layout_facts(layout)]),
            ("Oddities", list(self.recipe.notes)),
            ("Source", [self.recipe.source]),
            ("Version", [self.recipe.version]),
            ("Evidence", [self.recipe.evidence]),
        ]
