"""Recipes that copy no library. A kernel may follow each in any one of its sound ways."""

from dataclasses import replace

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.libraries.common import FP8, INT8, NVFP4
from bitparity.reference.recipes.record import Recipe, Ways

_SOURCE = "no library: the usual ways to write it in torch, Triton and CUDA"
# The largest floors of the catalogue, as the least amax that they leave alone: vLLM's per-row
# FP8 scale of 1 / (448 * 512), and torchao's NVFP4 scale of 2**-6.
_LARGEST_FLOOR, _LARGEST_NVFP4_FLOOR = 2.0**-9, 6 * 2.0**-6
_TENSOR_RULES = {
    "encode_scale": ("2688 / tensor_amax", "2688 * (1 / tensor_amax)"),
    "decode_scale": (
        *("tensor_amax / 2688", "tensor_amax * (1 / 2688)"),
        *("tensor_amax / 6 / 448", "tensor_amax / 448 / 6"),
    ),
}


def _guarded(scalings: list[tuple[str, str]], safe: str) -> tuple[tuple[str, str], ...]:
    """A factor of zero or inf would lose the block, so the right answer there is `safe`."""
    return tuple((factor, f"{scaled}{Ways.GUARD}({safe})") for factor, scaled in scalings)


def _float_scaled(name: str, element: str, top: int) -> Recipe:
    capped = f"clamp({top} / amax, 0, float32_max)"
    factors = [
        *("1 / scale", f"{top} / amax", f"{top} * (1 / amax)"),
        f"{capped} if 1 / {capped} == scale else 1 / scale",
        f"div_full({top}, amax)",
    ]
    scalings = [
        ("scale", "x / factor"),
        *((factor, "x * factor") for factor in factors),
        ("scale", "div_full(x, factor)"),
        # Here the factor serves only the guard.
        (f"amax / {top}", f"x / amax * {top}"),
        (f"amax * {top}", f"x * {top} / amax"),
        ("1 / amax", f"x * factor * {top}"),
        (f"amax / {top}", f"div_full(x, amax) * {top}"),
        (f"amax * {top}", f"div_full(x * {top}, amax)"),
    ]
    safe = "x / scale if scale != 0 else x * 0"
    return Recipe(
        name=name,
        **(FP8 if element == "e4m3fn" else INT8),
        block="axis",
        scale_rule=f"amax / {top}",
        scaled=safe,
        open_cases=("zero_scale", "infinite_scale"),
        ways=Ways(
            scale_rules=(
                *(f"amax / {top}", f"amax * (1 / {top})"),
                *(f"1 / ({top} / amax)", f"1 / ({top} * (1 / amax))"),
                f"1 / {capped} if amax != inf else 1",
                *(f"amax * rcp({top})", f"div_full(1, div_full({top}, amax))"),
            ),
            scalings=_guarded(scalings, safe),
            largest_floor=_LARGEST_FLOOR,
        ),
        source=_SOURCE,
        evidence=Evidence.FAMILY,
    )


def _nvfp4(name: str, given: str) -> Recipe:
    encodes = given == "encode_scale"
    up, down = (given, f"(1 / {given})") if encodes else (f"(1 / {given})", given)
    sixths = "amax / 6", "amax * (1 / 6)"
    scale_rules = [
        *(f"{sixth} * {up}" for sixth in sixths),
        *(f"{sixth} / {down}" for sixth in sixths),
        *(f"amax * ({up} / 6)", f"amax * ({up} * (1 / 6))", f"amax / (6 * {down})"),
        *(f"amax * {up} / 6", f"amax * {up} * (1 / 6)"),
        *(f"amax / {down} / 6", f"amax / {down} * (1 / 6)"),
        *(f"div_full({sixths[1]}, {down})", f"div_full(amax, 6 * {down})"),
    ]
    steps = f"scale / {up}", f"scale * {down}"
    approximate = f"rcp(scale * rcp({given}))" if encodes else f"rcp({given}) * (1 / scale)"
    scalings = [
        *((step, "x / factor") for step in steps),
        *((f"1 / ({step})", "x * factor") for step in steps),
        *((factor, "x * factor") for factor in (f"{up} / scale", f"{up} * (1 / scale)")),
        *(("scale", f"x {by} / factor") for by in (f"* {up}", f"/ {down}")),
        *(("scale", f"x / factor {by}") for by in (f"* {up}", f"/ {down}")),
        *((approximate, "x * factor"), (steps[1], "div_full(x, factor)")),
    ]
    by_tensor = f"* {given}" if encodes else f"/ {given}"
    safe = f"x {by_tensor} / scale if scale != 0 else x * 0"
    upward, downward = _TENSOR_RULES["encode_scale"], _TENSOR_RULES["decode_scale"]
    direct, inverse = (upward, downward) if encodes else (downward, upward)
    tensor_scale_rules = tuple(
        f"1 if tensor_amax == 0 else clamp({rule}, 0, float32_max)"
        for rule in (*direct, *(f"1 / ({each})" for each in inverse))
    )
    return Recipe(
        name=name,
        **NVFP4,
        tensor_scale=given,
        tensor_scale_rule=tensor_scale_rules[0],
        scale_rule=f"amax / 6 {by_tensor}",
        scaled=safe,
        decoder=f"element * ({steps[not encodes]})",
        open_cases=("zero_scale", "zero_tensor", "infinite_scale"),
        ways=Ways(
            scale_rules=tuple(scale_rules),
            scalings=_guarded(scalings, safe),
            tensor_scale_rules=tensor_scale_rules,
            largest_floor=_LARGEST_NVFP4_FLOOR,
        ),
        source=_SOURCE,
        evidence=Evidence.FAMILY,
    )


_FP8_ROW = _float_scaled("fp8_row", "e4m3fn", 448)
_INT8_ROW = _float_scaled("int8_row", "int8", 127)

ENTRIES = [
    replace(_FP8_ROW, name="fp8_tensor", block="tensor"),
    _FP8_ROW,
    replace(_FP8_ROW, name="fp8_1x128", block=128),
    replace(_FP8_ROW, name="fp8_128x128", block=(128, 128)),
    _INT8_ROW,
    replace(_INT8_ROW, name="int8_1x128", block=128),
    _nvfp4("nvfp4", "encode_scale"),
    _nvfp4("nvfp4_decode_scale", "decode_scale"),
]
