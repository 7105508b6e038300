"""What every kernel that quantises or dequantises is given."""

from dataclasses import dataclass

from torch import Tensor

from bitparity.reference.base.arrays import ceil_div
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reference.layouts.record import Layout
from bitparity.reference.recipes.record import Recipe


@dataclass(frozen=True)
class Geometry:
    """`cell` is the rows and columns of one block of an array of `shape`."""

    shape: tuple[int, ...]
    cell: tuple[int, int]

    @classmethod
    def of(cls, recipe: Recipe, shape: tuple[int, ...]) -> "Geometry":
        if len(shape) not in (2, 3):
            raise InputError(
                f"the data has {counted(len(shape), 'dimension')}; reshape it to 2, or 3 with "
                "experts."
            )
        whole = [max(size, 1) for size in shape[-2:]]
        axis = recipe.axis - len(shape) if recipe.axis >= 0 else recipe.axis
        if isinstance(recipe.block, tuple):
            cell = list(recipe.block)
        elif recipe.block == "tensor":
            cell = whole
        elif axis in (-2, -1):
            cell = [1, 1]
            cell[axis] = recipe.block if isinstance(recipe.block, int) else whole[axis]
        else:
            raise InputError(
                f"recipe has axis={recipe.axis}, but the data has shape {shape}; give -2 "
                f"for blocks down the columns, or -1."
            )
        for size, extent in zip(shape[-2:], cell, strict=True):
            if size % extent and not recipe.ragged:
                raise InputError(
                    f"the data has shape {shape}: {size} is no multiple of {recipe.name}'s "
                    f"block of {extent}; pad it to {size + -size % extent}."
                )
        return cls(shape, (cell[0], cell[1]))

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape of the scales."""
        return (*self.shape[:-2], *map(ceil_div, self.shape[-2:], self.cell))


@dataclass(frozen=True, eq=False, kw_only=True)
class Arrays:
    """Values and their quantised form, all checked. A kernel reads one side and fills the other."""

    recipe: Recipe
    geometry: Geometry
    values: Tensor
    value_type: str
    # Row-major, and two to a byte if `nibbles`.
    codes: Tensor
    nibbles: bool
    scales: Tensor | None
    zero_points: Tensor | None
    scale_layout: Layout
    # One float32 for each expert.
    tensor_wide: Tensor | None
    # Only for quantising. The kernel sets `refused` on a value that the recipe refuses.
    random_bits: Tensor | None = None
    random_width: int = 0
    refused: Tensor | None = None
