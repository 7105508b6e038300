"""torch's matrix products: plain, FP8, int8, and with int4 or int8 weights."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from bitparity.conformance.engine.declaring import implements
from bitparity.conformance.ops.gemm.sums.summation import generation_of

Tensor = torch.Tensor

_GROUP = 128
_WIDE = {"fp16": "float16", "bf16": "bfloat16"}
# It takes any M above 16. The multiple keeps the checks there, and the shapes add ragged ones.
_INT_MM_ON_GPU: dict[str, Any] = {
    "multiple_of": (32, 16, 16),
    "shapes": [(17, 80, 144), (33, 32, 608), (65, 112, 80), (127, 240, 400), (257, 16, 96)],
}


def gemm_kernels(device: str) -> Iterator[Callable[..., Any]]:
    on_gpu = device.startswith("cuda")

    def claim(contract: str, name: str, function: Callable[..., Any], **more: Any) -> Any:
        # A copy, so that claims do not pile up on one function.
        keywords: dict[str, Any] = {"device": device, "contiguous": True, "alignment": 16, **more}
        return implements(f"gemm/{contract}", name=f"torch.{name}", **keywords)(partial(function))

    def on_hopper(**options: Any) -> dict[str, Any]:
        is_hopper = generation_of(device) == "hopper"
        return {"accumulation": "hopper.wgmma", **options} if is_hopper else {}

    if not on_gpu or torch.cuda.get_device_capability(device) >= (8, 9):
        modes = {"_scaled_mm": on_hopper(promote_every=128)}
        modes |= {"_scaled_mm.fast": on_hopper()} if on_gpu else {}
        for name, sums in modes.items():
            scaled_mm = partial(_scaled_mm, use_fast_accum=name.endswith("fast"))
            by_tensor = sums and {"scale_order": "product"}
            yield claim(
                "fp8", name, partial(scaled_mm, out_dtype=torch.float32), **by_tensor, **sums
            )
            by_row: dict[str, Any] = {"scales": "row", "bias": True, "out_dtype": "bfloat16"}
            if name.endswith("fast"):
                # With row scales, cuBLASLt has no such kernel for few rows and a long K.
                by_row["max_shape"] = None, None, 4096
            yield claim("fp8", name, partial(scaled_mm, out_dtype=torch.bfloat16), **by_row, **sums)
    for format, dtype in _WIDE.items():
        # cuBLAS splits K where there are few rows.
        sums = on_hopper(split_k="any")
        yield claim("fp8", "mm", _mm, a_format=format, out_dtype=dtype, **sums)
    yield claim("fp8", "mm", partial(_mm_of_float32, "highest"), a_format="fp32")
    if on_gpu:
        yield claim("fp8", "mm", partial(_mm_of_float32, "high"), a_format="tf32")
    limits = _INT_MM_ON_GPU if on_gpu else {}
    yield claim("int8", "_int_mm", lambda a, b: torch._int_mm(a, b.T), out_dtype="int32", **limits)

    int8_weights = {"layout": "column_major", "scale_applied": "accumulator"}
    yield claim("weight_only", "_weight_int8pack_mm", _int8_weights, **int8_weights)
    int4_weights: dict[str, Any] = {"group": _GROUP, "zero_points": "float"}
    if on_gpu:
        int4_weights |= {"layout": "tinygemm.int4.k8", "dtypes": ["bfloat16"]}
        yield claim("weight_only", "_weight_int4pack_mm", _int4_weights, **int4_weights)
    else:
        int4_weights |= {"layout": "nibbles", "scale_applied": "accumulator"}
        yield claim("weight_only", "_weight_int4pack_mm_for_cpu", _int4_on_cpu, **int4_weights)


def _scaled_mm(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None = None, **modes: Any
) -> Tensor:
    return torch._scaled_mm(a, b.T, a_scale, b_scale.t(), bias, **modes)


def _mm(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b.T)


def _mm_of_float32(precision: str, a: Tensor, b: Tensor) -> Tensor:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        return _mm(a, b)
    finally:
        torch.set_float32_matmul_precision(before)


def _int8_weights(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    if x.is_cuda and not (len(x) and len(weight)):
        raise ValueError("an empty product would leave a CUDA error for the next call to find")
    return torch._weight_int8pack_mm(x, weight, scales)


def _int4_weights(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(x, weight, _GROUP, torch.stack([scales, zeros], -1))


def _int4_on_cpu(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """Its layout depends on the processor, so torch's own packer is given the codes plus 8."""
    unsigned = torch.stack([weight + 8, (weight >> 4) + 8], -1).flatten(1).int() & 15
    packed = torch._convert_weight_to_int4pack_for_cpu(unsigned.T.contiguous(), 1)
    return torch._weight_int4pack_mm_for_cpu(x, packed, _GROUP, torch.stack([scales, zeros], -1))
