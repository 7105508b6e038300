"""bitsandbytes' NF4 and FP4, and the 8-bit recipe with which it quantises their scales."""

from dataclasses import replace

from bitparity.reference.base.evidence import Evidence
from bitparity.reference.recipes.record import Recipe

_FLATTENS = "bitsandbytes flattens x first, which is the same when its rows are whole blocks."
_SCALED = "x / amax if factor == 0 else x / amax if factor == inf else x * factor"

_FP4_CUDA = Recipe(
    name="fp4.bnb",
    element="fp4_bnb",
    scale_format="fp32",
    block=64,
    scale_rule="amax",
    factor="0 if amax == 0 else rcp(amax)",
    scaled=f"0 if amax == 0 else {_SCALED}",
    nonfinite="skip",
    open_cases=("undefined_cast",),
    source="bitsandbytes-foundation/bitsandbytes csrc/kernels.cu @95f9af3",
    evidence=Evidence.SOURCE,
    notes=(
        _FLATTENS,
        "Where rcp flushes its operand or its result, the kernel loses the block. This recipe "
        "divides there.",
    ),
)
_NF4_CPU = Recipe(
    name="nf4.bnb_cpu",
    element="nf4",
    scale_format="fp32",
    block=64,
    scale_rule="amax",
    factor="1 / clamp(amax, 1e-38, inf)",
    open_cases=("undefined_cast",),
    source="bitsandbytes 0.50 backends/default/ops.py",
    evidence=Evidence.REAL_CODE,
    notes=(_FLATTENS,),
)

ENTRIES = [
    replace(
        _FP4_CUDA,
        name="nf4.bnb",
        element="nf4",
        scaled=f"-1 if amax == 0 else {_SCALED}",
        notes=(*_FP4_CUDA.notes, "A zero block has code 0, which decodes as -0."),
    ),
    _FP4_CUDA,
    _NF4_CPU,
    replace(
        _NF4_CPU,
        name="fp4.bnb_cpu",
        element="fp4_bnb_cpu",
        open_cases=("undefined_cast", "zero_sign"),
        notes=(
            _FLATTENS,
            "Code 8 decodes as +0 in the PyTorch and AVX-512 decoders, and as -0 in "
            "the scalar one.",
        ),
    ),
    replace(
        _NF4_CPU,
        name="dynamic8.bnb_torch",
        element="dynamic8",
        block=256,
        notes=(
            _FLATTENS,
            "This is the PyTorch fallback of quantize_blockwise. The native CPU kernel "
            "looks its codes up in a coarser table.",
        ),
    ),
]
