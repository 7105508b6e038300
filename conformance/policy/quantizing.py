"""Quantising torch tensors by any recipe: with the kernels on a GPU, the reference elsewhere."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import pad

from bitparity import device
from bitparity.conformance.calling.frameworks import array_from, tensor_from
from bitparity.conformance.policy.document import advice, spelt
from bitparity.device.ops import any_recipe
from bitparity.device.runtime.gpu import is_nvidia
from bitparity.device.runtime.tensors import VALUE_TYPES
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.formats.table import Format
from bitparity.reference.recipes import hadamard, quantizer
from bitparity.reference.recipes.quantized import dequantize
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.statistics import given_scale_recipe
from bitparity.reference.recipes.table import RECIPES
from bitparity.reference.te import DelayedScaling

DELAYED = "fp8_delayed_scaling"
CURRENT = "fp8_current_scaling"
_RANDOM_WIDTH = 8

# TransformerEngine's FakeQuant takes its scale from the Python rule of delayed scaling.
_MULTIPLIER = "1 if amax == 0 else min(1 / amax * element_max, float32_max) if amax < inf else 1"
_FAKE_FP8 = replace(
    RECIPES["fp8_tensor.te"],
    name="FP8E4M3",
    scale_rule=f"1 / ({_MULTIPLIER})",
    factor=_MULTIPLIER,
    nonfinite="propagate",
)
TE_FORMATS = {
    "FP8E4M3": _FAKE_FP8,
    "FP8E5M2": replace(_FAKE_FP8, name="FP8E5M2", element="e5m2"),
    "MXFP8E4M3": RECIPES["mxfp8_e4m3.te"],
    "MXFP8E5M2": RECIPES["mxfp8_e5m2.te"],
}
# Its training recipes, for an activation, a weight and a gradient.
TE_RECIPES = {
    DELAYED: tuple(map(given_scale_recipe, ("e4m3fn", "e4m3fn", "e5m2"))),
    CURRENT: (RECIPES["fp8_tensor.te"], RECIPES["fp8_tensor.te"], RECIPES["fp8_e5m2_tensor.te"]),
    "fp8_block_scaling": tuple(RECIPES[f"fp8_{n}.te"] for n in ("1x128", "128x128", "1x128")),
    "mxfp8": (RECIPES["mxfp8_e4m3.te"],) * 3,
}
_ROLES = {"activation": 0, "weight": 1, "gradient": 2, "output": 0, "dgrad": 2, "wgrad": 2}


def quant_formats() -> list[str]:
    return [*TE_FORMATS, *RECIPES]


def recipe_name(name: object) -> str:
    """The spelling of one of TransformerEngine's recipes or formats, or of a recipe of ours."""
    known = [*TE_RECIPES, *quant_formats()]
    if found := spelt(str(name), known):
        return found
    raise InputError(
        f"unknown recipe {name!r}. {advice(str(name), known)} `bitparity list recipes` shows more."
    )


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """What a `Quantizer` returns.

    `codes`, `scales` and the float32 values `restored` are those of the matrix `source`, which is
    `original` with its leading axes joined, and transposed or rotated if need be.
    """

    original: torch.Tensor
    quantizer: "Quantizer"
    transposed: bool
    source: torch.Tensor
    codes: torch.Tensor
    scales: torch.Tensor
    restored: torch.Tensor

    @property
    def format(self) -> Format:
        return self.quantizer.recipe.element_type

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return the values in the original's shape, and by default in its dtype."""
        values, recipe = self.restored, self.quantizer.recipe
        if recipe.hadamard_signs is not None:
            back = tensor_from(hadamard.transform_matrix(recipe.hadamard_signs).T).to(values.device)
            values = (values.reshape(-1, hadamard.POINTS).double() @ back).view(values.shape)
        values = values.T if self.transposed else values
        rows, columns = as_matrix(self.original).shape
        values = values[:rows, :columns].to(dtype or self.original.dtype)
        return values.contiguous().view(self.original.shape)


class Quantizer:
    """Quantises torch tensors by a recipe.

    `tensor_name` matters only to recipes that treat weights, activations and gradients differently.
    """

    def __init__(
        self, recipe: str | Recipe, tensor_name: str = "activation", seed: str = ""
    ) -> None:
        self.name = recipe.name if isinstance(recipe, Recipe) else recipe_name(recipe)
        role = _ROLES[one_of("tensor_name", tensor_name, _ROLES)]
        if self.name in TE_RECIPES:
            recipe = TE_RECIPES[self.name][role]
        self.recipe = recipe if isinstance(recipe, Recipe) else (RECIPES | TE_FORMATS)[self.name]
        # A block at the edge may be partial, since models come in any size.
        self._unrotated = replace(self.recipe, ragged=True, hadamard_signs=None)
        self._delayed = DelayedScaling.start(1) if self.name == DELAYED else None
        self._seed = zlib.crc32(f"{seed} {tensor_name}".encode())

    def step(self) -> None:
        """End an iteration, which advances delayed scaling and the seed of stochastic rounding."""
        self._seed += 1
        if self._delayed is not None:
            self._delayed = self._delayed.updated("delayed.te_bulk", format=self.recipe.element)

    def __call__(self, tensor: torch.Tensor, axis: int | None = None) -> QuantizedTensor:
        """Quantise `tensor`. With an `axis`, blocks run along that axis of it as a matrix."""
        axis = None if axis is None else whole_number("axis", axis, -2, 1) % 2
        source = as_matrix(tensor)
        source = source if source.dtype in VALUE_TYPES else source.float()
        recipe = self._unrotated
        is_oriented = isinstance(recipe.block, int) or recipe.block == "axis"
        transposed = axis is not None and is_oriented and recipe.axis % 2 != axis
        source = source.T if transposed else source
        if self.recipe.hadamard_signs is not None:
            source = _rotated(source, self.recipe)
        scale = random_bits = None
        if self._delayed is not None:
            scale = float(self._delayed.scale[0])
            self._delayed = self._delayed.observed([float(_amax(source))])
        if recipe.rounding == "stochastic":
            # A generator of its own leaves the model's dropout as it was.
            generator = torch.Generator(source.device).manual_seed(self._seed)
            random_bits = torch.empty(source.shape, dtype=torch.int32, device=source.device)
            random_bits.random_(1 << _RANDOM_WIDTH, generator=generator)
        run = by_kernels if is_nvidia(source.device) else by_reference
        codes, scales, restored = run(source, recipe, scale, random_bits)
        return QuantizedTensor(tensor.detach(), self, transposed, source, codes, scales, restored)


def as_matrix(tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
        found = getattr(tensor, "dtype", type(tensor).__name__)
        raise InputError(f"tensor is {found}; pass a floating-point torch tensor.")
    return tensor.detach().reshape(tensor.shape[:-1].numel(), tensor.shape[-1:].numel())


Parts = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def by_reference(
    x: torch.Tensor, recipe: Recipe, scale: float | None, random_bits: torch.Tensor | None
) -> Parts:
    """Codes, scales and restored values. A static recipe's scale is the one it decodes with."""
    q = quantizer.quantize(
        array_from(x),
        recipe,
        encode_scale=scale,
        tensor_scale="computed" if recipe.tensor_scale and scale is None else "given",
        random_bits=None if random_bits is None else array_from(random_bits),
        random_width=None if random_bits is None else _RANDOM_WIDTH,
    )
    stored = q.scales
    if recipe.static:
        stored = np.asarray(q.decode_scale if q.encode_scale is None else 1 / q.encode_scale)
    codes, scales, values = (tensor_from(a).to(x.device) for a in (q.codes, stored, dequantize(q)))
    return codes, scales, values


def by_kernels(
    x: torch.Tensor, recipe: Recipe, scale: float | None, random_bits: torch.Tensor | None
) -> Parts:
    wide = torch.full((), scale or 1.0, dtype=torch.float32, device=x.device)
    if recipe.tensor_scale and scale is None:
        wide = device.tensor_scale(x, recipe)
    codes, *per_block = device.quantize(
        x,
        recipe,
        wide,
        random_bits=random_bits,
        random_width=_RANDOM_WIDTH,
        code_layout="row_major",
    )
    scales, zero_points = (*per_block, None, None)[:2]
    if recipe.decoder_argument == "tensor_amax":
        decodes_with = _amax(x)
    else:
        decodes_with = wide if recipe.decoder_argument == recipe.tensor_scale else 1 / wide
    restored = device.dequantize(
        codes, scales, recipe, decodes_with, zero_points=zero_points, code_layout="row_major"
    )
    if scales is None:
        scales = wide if recipe.tensor_scale == "decode_scale" else 1 / wide
    return codes, scales, restored


def _amax(x: torch.Tensor) -> torch.Tensor:
    """As TransformerEngine takes it, passing over NaN."""
    if not x.numel():
        return x.new_zeros((), dtype=torch.float32)
    return x.abs().nan_to_num(0, posinf=torch.inf).max().float()


def _rotated(x: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    x = pad(x, (0, -x.shape[1] % hadamard.POINTS)).contiguous()
    if is_nvidia(x.device):
        return any_recipe.transformed(x, recipe)
    return tensor_from(hadamard.transformed(array_from(x), recipe)).to(x.device)
