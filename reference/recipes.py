"""The table of recipes."""

from dataclasses import replace
from typing import Any

from bitparity.reference.errors import InputError, one_of
from bitparity.reference.evidence import Evidence
from bitparity.reference.recipe_record import Recipe
from bitparity.reference.scale_rules import POWER_OF_TWO_RULES

PUBLIC_FIELDS = (
    "rounding",
    "overflow",
    "axis",
    "block",
    "scale_rule",
    "scale_min",
    "negative_zero",
)

_MX_ELEMENTS = {
    "mxfp8_e4m3": "e4m3fn",
    "mxfp8_e5m2": "e5m2",
    "mxfp6_e2m3": "e2m3",
    "mxfp6_e3m2": "e3m2",
    "mxfp4": "e2m1",
    "mxint8": "mxint8",
}
_MX = [
    Recipe(
        name=f"{family}.{rule}",
        element=element,
        scale_format="e8m0",
        block=32,
        scale_rule=rule,
        exact=True,
        nonfinite="poison",
        open_cases=("zero_block", "nonfinite"),
        source="OCP Microscaling Formats 1.0"
        + (", section 6.3" if rule == "floor" else f", with torchao 0.18's {rule.upper()} rule"),
        # torchao has no MXINT8, and gfloat has only the floor rule.
        evidence=Evidence.SOURCE if family == "mxint8" and rule != "floor" else Evidence.REAL_CODE,
    )
    for family, element in _MX_ELEMENTS.items()
    for rule in POWER_OF_TWO_RULES
]

_NVFP4: dict[str, Any] = {"element": "e2m1", "scale_format": "e4m3fn", "block": 16}
_ENCODE_SCALE_FROM_AMAX = (
    "1 if tensor_amax == 0 else 1 if tensor_amax == inf else min(2688 / tensor_amax, float32_max)"
)
_TRTLLM_HOST = "NVIDIA/TensorRT-LLM cpp/tensorrt_llm/thop/fp4Op.cpp"
_TRTLLM_GPU = "NVIDIA/TensorRT-LLM cpp/tensorrt_llm/kernels/quantization.cuh @039cbcb"
_TRTLLM_UE8M0_DECODER = "element * (0 if scale_code == 0 else inf if scale_code == 255 else scale)"
_TRTLLM_UE8M0_ODDITY = (
    "The decoder reads scale byte 0 as 0.0 and 255 as +inf, where OCP has 2**-127 and NaN."
)

_LIBRARIES = [
    Recipe(
        name="nvfp4.torchao",
        **_NVFP4,
        tensor_scale="decode_scale",
        tensor_scale_rule="1 if tensor_amax / 2688 == 0 else tensor_amax / 2688",
        scale_rule="(amax / 6) / decode_scale",
        scale_min=2.0**-6,
        factor="(1 / decode_scale) / scale",
        scaled="x * factor if factor != inf else (x / decode_scale) / scale",
        decoder="element * (decode_scale * scale)",
        open_cases=("zero_tensor",),
        source="torchao 0.18 prototype/mx_formats/nvfp4_tensor.py",
        evidence=Evidence.REAL_CODE,
        notes=(
            "torchao turns an all-zero tensor into NaN scales, and zeros into non-zeros once its "
            "factor overflows. Values are lost there, so this recipe departs from it.",
        ),
    ),
    Recipe(
        name="nvfp4.te",
        **_NVFP4,
        tensor_scale="encode_scale",
        tensor_scale_rule=_ENCODE_SCALE_FROM_AMAX,
        scale_rule="amax * (encode_scale * (1 / 6))",
        factor="min(1 / (scale * (1 / encode_scale)), float32_max)",
        decoder="element * ((scale * tensor_amax) * (1 / 2688))",
        nonfinite="skip",
        source="NVIDIA/TransformerEngine transformer_engine/common/cast/nvfp4 @d0067d0",
        evidence=Evidence.SOURCE,
        notes=(
            "Under a scale of zero, zeros stay and other elements usually become +-6.",
            "TransformerEngine stores the tensor's amax, so its decoder takes that.",
        ),
    ),
    Recipe(
        name="nvfp4.trtllm",
        **_NVFP4,
        tensor_scale="encode_scale",
        tensor_scale_rule=_ENCODE_SCALE_FROM_AMAX,
        scale_rule="encode_scale * (amax * rcp(6))",
        factor="rcp(scale * rcp(encode_scale)) if amax != 0 else 0",
        decoder="element * (scale * decode_scale)",
        nonfinite="skip_unless_all",
        open_cases=("zero_tensor",),
        source=f"{_TRTLLM_GPU}; decoder: e2m1_and_ufp8sf_scale_to_float_v2 in {_TRTLLM_HOST}",
        evidence=Evidence.SOURCE,
        notes=(
            "When a non-zero block's scale rounds to zero the factor is inf: its elements become "
            "+-6, and its zeros +6. An encode_scale above 2**117 can do that under any scale.",
            "The decoder (v2) takes decode_scale = 1 / encode_scale and reads the scale as signed "
            "E4M3. It is matched against the real code.",
        ),
    ),
    Recipe(
        name="mxfp4.trtllm",
        element="e2m1",
        scale_format="e8m0",
        block=32,
        scale_rule="amax * rcp(6)",
        scale_rounding="up",
        factor="0 if raw_scale == 0 else 1 if scale_code == 0 else 1 / scale",
        decoder=_TRTLLM_UE8M0_DECODER,
        nonfinite="skip_unless_all",
        source=f"{_TRTLLM_GPU}; decoder: e2m1_and_ufp8sf_scale_to_float_v2 in {_TRTLLM_HOST}",
        evidence=Evidence.SOURCE,
        notes=(
            "Under scale byte 0 the factor is 1, so the codes are zeros.",
            f"{_TRTLLM_UE8M0_ODDITY} It (v2) is matched against the real code.",
        ),
    ),
    Recipe(
        name="fp4_ue8m0.trtllm_cpu",
        element="e2m1",
        scale_format="e8m0",
        block=32,
        scale_rule="floor",
        scale_min=2.0**-126,
        decoder=_TRTLLM_UE8M0_DECODER,
        nonfinite="refuse",
        source=f"{_TRTLLM_HOST}: float_to_e2m1_and_ufp8sf_scale and its v1 decoder, sfType 0",
        evidence=Evidence.REAL_CODE,
        notes=(_TRTLLM_UE8M0_ODDITY,),
    ),
    Recipe(
        name="fp4_ue4m3.trtllm_cpu",
        **_NVFP4,
        scale_rule="floor",
        scale_min=2.0**-6,
        decoder="element * pow2(floor(scale_code / 8) - 7)",
        nonfinite="refuse",
        amax_limit=1024.0,
        source=f"{_TRTLLM_HOST}: float_to_e2m1_and_ufp8sf_scale and its v1 decoder, sfType 1",
        evidence=Evidence.REAL_CODE,
        notes=(
            "This is not NVFP4: the scale is a power of two, although it is stored as E4M3.",
            "The decoder (v1) drops the scale's mantissa and reads its sign as an exponent bit: "
            "0x00 means 2**-7 and 0x80 means 2**9.",
        ),
    ),
]

RECIPES: dict[str, Recipe] = {entry.name: entry for entry in (*_MX, *_LIBRARIES)}


def recipe(name: str | Recipe, **changes: Any) -> Recipe:
    """The recipe with this name, or a variant of it with some public fields changed."""
    base = name if isinstance(name, Recipe) else RECIPES[one_of("recipe", name, RECIPES)]
    for field in changes:
        one_of("recipe field", field, PUBLIC_FIELDS)
    if isinstance(changes.get("block"), list):
        changes["block"] = tuple(changes["block"])
    if all(getattr(base, field) == value for field, value in changes.items()):
        return base
    return replace(base, **changes, evidence=Evidence.DECLARED)


def register_recipe(entry: Recipe) -> Recipe:
    """Add a recipe to the table, which also gives it its contracts."""
    if RECIPES.setdefault(entry.name, entry) != entry:
        raise InputError(f"another recipe is already named {entry.name!r}; choose a new name.")
    return entry
