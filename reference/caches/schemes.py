"""What a cache holds: its layout, and the recipe by which values become its codes."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from bitparity.reference.base.errors import InputError, one_of
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.caches.record import CacheLayout, Field
from bitparity.reference.caches.table import cache_layout
from bitparity.reference.formats.table import get_format
from bitparity.reference.recipes.record import Recipe
from bitparity.reference.recipes.table import RECIPES
from bitparity.reference.recipes.table import recipe as get_recipe

CACHE_FORMATS = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "int8", "bf16", "fp16", "fp32")
SCALES = ("tensor", "head", "token")
# How a value meets a scale that was given.
DIVISIONS = {
    "exact": "x / scale",
    "reciprocal": "x * (1 / scale)",
    "approximate": "div_full(x, scale)",
    "rounded": "narrow(x / scale)",
}
PAIRINGS = {"neox": "i and i + rotary_dim / 2", "gptj": "2i and 2i + 1"}

_DECODERS = ("element * scale", "element * (scale * decode_scale)")
_VLLM = "vllm-project/vllm csrc/libtorch_stable/cache_kernels.cu @00eb0c8"
_FLASH_MLA = "deepseek-ai/FlashMLA tests/quant.py @9241ae3"

_VLLM_656 = Recipe(
    name="mla_656.vllm",
    element="e4m3fn",
    scale_format="fp32",
    block=128,
    scale_rule="amax / 448",
    scale_min=2.0**-126,
    scaled="x / scale",
    nonfinite="skip",
    source=_VLLM,
    evidence=Evidence.HARDWARE,
)
_POWER_OF_TWO_656 = replace(
    _VLLM_656,
    name="mla_656.power_of_two",
    scale_rule="pow2(ceil(log2(max(amax / 448, 1e-4))))",
    scale_min=0.0,
    source=_FLASH_MLA,
    notes=("Readers that round or truncate a scale agree only on these.",),
)
_INDEXER = replace(_VLLM_656, name="indexer.vllm", amax_min=1e-4, scale_min=0.0)
_TRITON_TOKEN = replace(
    _VLLM_656,
    name="fp8_token.vllm_triton",
    block="axis",
    scale_rule="amax * rcp(448)",
    scale_min=1e-6,
    factor="div_full(1, scale)",
    scaled="x * factor",
    nan_becomes="highest",
    source="vllm 0.36 v1/attention/ops/triton_reshape_and_cache_flash.py",
)
_NVFP4 = replace(RECIPES["nvfp4_decode_scale"], ways=None, open_cases=(), evidence=Evidence.SOURCE)
_ENTRIES = (
    replace(_VLLM_656, version="vLLM up to 0.30"),
    _POWER_OF_TWO_656,
    replace(
        _POWER_OF_TWO_656,
        name="mla_584",
        scale_format="e8m0",
        block=64,
        open_cases=("nonfinite",),
        nonfinite="propagate",
        scale_rule="pow2(ceil(log2(clamp(amax / 448, 1e-4, inf)))) if amax < inf else nan",
        evidence=Evidence.SOURCE,
        notes=(),
    ),
    _INDEXER,
    replace(_INDEXER, name="indexer.vllm_ue8m0", scale_rule="pow2(ceil(log2(amax / 448)))"),
    _TRITON_TOKEN,
    replace(
        _TRITON_TOKEN,
        name="int8_token.vllm_triton",
        element="int8",
        scale_rule="amax * rcp(127)",
        # Triton's clamp takes NaN to the upper bound only if the bounds are symmetric.
        scaled="max(x * factor, -128)",
        nan_becomes="nan",
        rounding="ties_away",
    ),
    replace(
        _NVFP4,
        name="nvfp4_cache.vllm",
        scale_rule="(1 / decode_scale) * (amax * rcp(6))",
        factor="rcp(scale * rcp(1 / decode_scale)) if scale != 0 else 0",
        scaled="x * factor",
        nonfinite="skip_unless_all",
        source="vllm-project/vllm csrc/libtorch_stable/nvfp4_kv_cache_kernels.cu @0f7546a",
    ),
    replace(
        _NVFP4,
        name="nvfp4_cache.flashinfer",
        scale_rule="flush(amax) * rcp(6 * decode_scale)",
        factor="rcp(scale * decode_scale) if scale != 0 else 0",
        scaled="flush(x) * factor",
        nonfinite="skip",
        source="flashinfer 0.7.8 include/flashinfer/page.cuh, built with fast math",
        evidence=Evidence.HARDWARE,
    ),
    Recipe(
        name="fp4_cache.sglang",
        element="e2m1",
        scale_format="e8m0",
        block=16,
        scale_rule="pow2(ceil(log2(clamp(amax / 6, 1e-10, inf))))",
        # The sign comes from a comparison with zero, so -0 becomes +0.
        scaled="x / scale + 0",
        rounding="ties_away",
        open_cases=("nonfinite", "undefined_cast"),
        source="sglang 1.0.1 srt/layers/quantization/kvfp4_tensor.py",
        evidence=Evidence.HARDWARE,
    ),
)
# Those of cache writers alone. A cache may also follow most of `RECIPES`.
CACHE_RECIPES = {entry.name: entry for entry in _ENTRIES}

# By the formats of the codes and the scales, and the block.
_DEFAULT_RECIPES = {
    ("e4m3fn", "fp32", None): "fp8_row",
    ("e4m3fnuz", "fp32", None): "fp8_fnuz_row.vllm",
    ("int8", "fp32", None): "int8_row",
    ("e4m3fn", "fp32", 128): "fp8_1x128",
    ("e4m3fn", "e8m0", 64): "mla_584",
    ("e2m1", "e4m3fn", 16): "nvfp4_decode_scale",
}


@dataclass(frozen=True)
class Scheme:
    """Without a `recipe`, values are stored as they are. So is any field of 16 bits or more."""

    layout: CacheLayout
    recipe: Recipe | None
    per_head: bool = False

    def is_quantized(self, field: Field) -> bool:
        return field.format.bits <= 8

    def given_scale(self, field: Field) -> str | None:
        """The argument that holds a field's scale. MLA has one for the whole token."""
        if not (self.recipe and self.recipe.tensor_scale and self.is_quantized(field)):
            return None
        return f"{field.name}_scale" if self.layout.has_heads else "scale"

    @cached_property
    def given_scales(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(self.given_scale, self.layout.values))))

    @cached_property
    def dtype(self) -> str | None:
        """The only one that values may have, if some are stored as they are."""
        plain = (f.format for f in self.layout.values if not self.is_quantized(f))
        return next((str(format.dtype) for format in plain), None)

    @cached_property
    def rotated(self) -> Field:
        """The field that RoPE turns."""
        return next(field for field in self.layout.values if field.name in ("k", "k_rope"))


def cache_recipe(name: str | Recipe) -> Recipe:
    known = CACHE_RECIPES | RECIPES
    return name if isinstance(name, Recipe) else known[one_of("recipe", name, known)]


def stored_as(recipe: Recipe) -> tuple[str, str, int | None]:
    """The formats of its codes and its scales, and its block if that is not a whole head."""
    block = recipe.block if isinstance(recipe.block, int) else None
    return recipe.element_type.name, recipe.scale_type.name, block


def suits_a_cache(recipe: Recipe) -> bool:
    along_heads = recipe.axis == -1 and (recipe.block == "axis" or isinstance(recipe.block, int))
    refuses = recipe.nonfinite == "refuse" or recipe.amax_limit
    is_plain = not (refuses or recipe.ragged) and recipe.hadamard_signs is None
    has_format = recipe.element in (*CACHE_FORMATS, "e2m1") and recipe.rounding != "stochastic"
    return along_heads and is_plain and has_format and recipe.decoder in _DECODERS


@lru_cache(maxsize=256)
def cache_scheme(
    layout: str | CacheLayout = "nhd",
    format: object = "e4m3fn",
    scales: str = "tensor",
    recipe: str | Recipe | None = None,
    division: str = "exact",
    **changes: Any,
) -> Scheme:
    """`format` and `scales` count unless the layout or a `recipe` settles them.

    `changes` are to the recipe's public fields.
    """
    chosen, element = cache_layout(layout), one_of("format", get_format(format).name, CACHE_FORMATS)
    one_of("scales", scales, SCALES)
    if chosen.fixes_formats:
        first = chosen.values[0]
        stored = next((first.format.name, f.format.name, f.block) for f in chosen.fields if f.of)
        own = _stored_recipe(recipe or _DEFAULT_RECIPES[stored], changes)
        if stored_as(own) != stored:
            raise InputError(
                f"recipe is {own.name!r}, but {chosen.name} holds {stored[0]} codes with one "
                f"{stored[1]} scale for each {stored[2]}; try {_DEFAULT_RECIPES[stored]!r}."
            )
        return Scheme(chosen, own)
    if recipe is None and get_format(element).bits > 8:
        return Scheme(chosen.holding(element), None)
    if recipe is None and scales != "token":
        if scales == "head" and not chosen.has_heads:
            raise InputError(f"scales is 'head', but {chosen.name} has no heads.")
        static = get_recipe(
            static_recipe(element, one_of("division", division, DIVISIONS)), **changes
        )
        return Scheme(chosen.holding(element), static, per_head=scales == "head")
    own = _stored_recipe(recipe or _by_token(element), changes)
    element, scale_format, block = stored_as(own)
    if block and (not chosen.has_heads or (element == "e2m1" and chosen.name == "split")):
        raise InputError(f"recipe is {own.name!r}, whose blocks {chosen.name} cannot hold.")
    return Scheme(chosen.holding(element, True, scale_format, block), own)


def _stored_recipe(name: str | Recipe, changes: dict[str, Any]) -> Recipe:
    recipe = get_recipe(cache_recipe(name), **changes)
    if not suits_a_cache(recipe):
        raise InputError(
            f"recipe is {recipe.name!r}, but a cache needs one whose scales each cover a head or "
            "a part of one, and multiply on reading, such as 'fp8_row' or 'nvfp4_decode_scale'."
        )
    return recipe


def static_recipe(element: str, division: str = "exact") -> Recipe:
    return replace(
        RECIPES["int8_static.vllm"],
        name=f"{element} under a given scale",
        element=element,
        scaled=DIVISIONS[division],
        source=_VLLM,
        evidence=Evidence.SOURCE,
        notes=(),
    )


def _by_token(element: str) -> str | Recipe:
    plain = replace(_VLLM_656, name=f"{element} by token", element=element, block="axis")
    fallback = replace(plain, scale_rule="amax / element_max", evidence=Evidence.FAMILY)
    return _DEFAULT_RECIPES.get((element, "fp32", None), fallback)
