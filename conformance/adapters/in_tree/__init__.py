"""The in-tree CUDA kernels, claiming their contracts as anybody's kernel would."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bitparity import device
from bitparity.conformance.adapters.in_tree.fused import (
    FUSED_OPTIONS,
    fused_declarations,
    fused_launcher,
    thorough_fused_options,
)
from bitparity.conformance.adapters.in_tree.gemms import (
    GEMM_OPTIONS,
    THOROUGH_GEMM_OPTIONS,
    gemm_launcher,
    plain_gemm_declarations,
)
from bitparity.conformance.adapters.in_tree.layouts import (
    LAYOUT_OPTIONS,
    layout_launcher,
    quick_layout_declarations,
)
from bitparity.conformance.adapters.in_tree.recipes import (
    dequantizer,
    quantizer,
    quick_declarations,
)
from bitparity.conformance.adapters.in_tree.scales import SCALE_OPTIONS, scale_launcher
from bitparity.conformance.adapters.in_tree.tensor_cores import (
    tensor_core_claims,
    tensor_core_kernel,
)
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.ops.cast.decode import Decode
from bitparity.conformance.ops.cast.encode import Cast
from bitparity.conformance.ops.catalogue import contract_names, get_contract
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.dequantize import Dequantize
from bitparity.conformance.ops.stats.contract import Statistics
from bitparity.device.runtime.launching import kernels_from
from bitparity.device.runtime.program import KERNEL_FOLDER
from bitparity.device.runtime.targets import Target
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import FORMATS, ROUNDINGS

NAME = "bitparity"

_SWIZZLED = {"scale_layout": "scale_128x4"}
_SWIZZLED_EXPERTS = _SWIZZLED | {"experts": True}

# Every contract runs with its default options, and also with these.
_MORE_OPTIONS: list[tuple[str, dict[str, Any]]] = [
    ("cast/e4m3fn", {"overflow": "nonfinite"}),
    ("cast/e5m2", {"overflow": "saturate"}),
    *(("cast/e5m2", {"rounding": rounding}) for rounding in ROUNDINGS[1:]),
    ("cast/e8m0", {"rounding": "up", "overflow": "saturate"}),
    ("cast/e8m0", {"rounding": "toward_zero", "overflow": "saturate"}),
    ("decode/e4m3fn", {"out_dtype": "bfloat16"}),
    *FUSED_OPTIONS,
    *(
        (f"quantize/{name}", _SWIZZLED)
        for name in ("mxfp8_e4m3.rceil", "mxfp4.floor", "nvfp4.torchao")
    ),
    *((f"quantize/{name}", _SWIZZLED) for name in ("fp4_ue8m0.trtllm_cpu", "fp4_ue4m3.trtllm_cpu")),
    *((f"quantize/{name}", _SWIZZLED_EXPERTS) for name in ("nvfp4.trtllm", "mxfp4.trtllm")),
    ("quantize/nvfp4.te", {"tensor_scale": "computed"}),
    ("quantize/nvfp4.torchao", {"tensor_scale": "computed", "experts": True}),
    ("quantize/nvfp4.ct", {"tensor_scale": "computed"} | _SWIZZLED_EXPERTS),
    ("dequantize/fp4_ue4m3.trtllm_cpu", _SWIZZLED),
    ("dequantize/mxfp4.floor", _SWIZZLED | {"out_dtype": "bfloat16"}),
    ("dequantize/nvfp4.trtllm", _SWIZZLED_EXPERTS | {"out_dtype": "float16"}),
    ("stats/tensor", {"format": "e4m3fn"}),
    *LAYOUT_OPTIONS,
    *GEMM_OPTIONS,
]


# Higher profiles add every rounding and overflow rule of every format, and every recipe
# interleaved.
def _thorough_options() -> Iterator[tuple[str, dict[str, Any]]]:
    for name in contract_names():
        family, _, subject = name.partition("/")
        if family == "cast":
            yield from ((name, {"rounding": rounding}) for rounding in ROUNDINGS[1:])
            if FORMATS[subject].nan_code is not None:
                yield from (
                    (name, {"overflow": overflow}) for overflow in ("saturate", "nonfinite")
                )
        elif family in ("pack", "unpack"):
            yield name, {"experts": True}
        elif family == "quantize":
            yield name, _SWIZZLED_EXPERTS
    yield from SCALE_OPTIONS
    yield from THOROUGH_GEMM_OPTIONS
    yield from thorough_fused_options()
    yield "stats/tensor", {"format": "e5m2"}
    yield "checkpoint/gptq", {"bits": 3, "version": 2}
    for rounding in ROUNDINGS[1:-1]:
        yield "quantize/mxfp4.floor", {"rounding": rounding}
    yield "quantize/mxfp4.floor", {"code_layout": "nibbles_high_first", "negative_zero": False}
    yield "quantize/mxfp8_e4m3.floor", {"overflow": "nonfinite", "scale_layout": "scale_8x4"}


def in_tree_kernels(target: Target, thorough: bool, sources: Path | None = None) -> list[Kernel]:
    """`sources` is a folder of `.cu` files to use in place of the shipped ones."""
    claims = [
        *((name, {}) for name in contract_names()),
        *_MORE_OPTIONS,
        *(_thorough_options() if thorough else ()),
        *tensor_core_claims(target, thorough),
    ]
    kernels = (in_tree_kernel(name, options, target, sources, thorough) for name, options in claims)
    order = {name: place for place, name in enumerate(contract_names())}
    on_host = target.device.type == "cpu"
    distinct = {k.id: replace(k, takes_turns=on_host) for k in kernels if k is not None}
    return sorted(distinct.values(), key=lambda kernel: order[kernel.contract.name])


def in_tree_kernel(
    name: str, options: dict[str, Any], target: Target, sources: Path | None, thorough: bool = True
) -> Kernel | None:
    """None where we have no kernel: a user's own contract, or a GEMM of other arithmetic."""
    if sources is not None and not (sources / "cast/cast.cu").is_file():
        raise InputError(
            f"kernels is {str(sources)!r}, which has no cast/cast.cu; "
            f"give a copy of {KERNEL_FOLDER}."
        )
    contract = get_contract(name, options)
    origin = f"in-tree:{sources or ''}"

    def make(launcher: Callable[..., Any], /, **declared: Any) -> Kernel:
        function = kernels_from(sources)(launcher) if sources else launcher
        return make_kernel(
            function, contract=name, name=NAME, device=target.device, origin=origin, **declared
        )

    function: Any = _launcher(contract)
    if function is None:
        return tensor_core_kernel(contract, target, thorough, make)
    function.__bitparity_cuda_source__ = True
    declared: dict[str, Any] = (
        {"dtypes": contract.signature.dtypes} if isinstance(contract, Cast) else {}
    )
    declared |= plain_gemm_declarations(contract, thorough)
    declared |= fused_declarations(contract, thorough)
    if thorough and isinstance(contract, Quantize) and options == _SWIZZLED_EXPERTS:
        # These differ from the plain claims only in where things go, which no dtype changes.
        declared["dtypes"] = ("bfloat16",)
    if not thorough:
        declared |= quick_declarations(contract) | quick_layout_declarations(contract)
    return make(function, **options, **declared)


def _launcher(contract: Contract) -> Callable[..., Any] | None:
    if contract.name.startswith("fused/"):
        return fused_launcher(contract)
    match contract:
        case Cast(format=format, options=options):
            return lambda x, random_bits=None: device.cast(
                x, format, random_bits=random_bits, **options.values()
            )
        case Decode(format=format):
            dtype = getattr(torch, contract.options.out_dtype)
            return lambda codes: device.decode(codes, format, out_dtype=dtype)
        case Statistics(format=cast_to):
            return lambda x, scale=None: device.tensor_stats(x, scale, format=cast_to)
        case Quantize():
            return quantizer(contract)
        case Dequantize():
            return dequantizer(contract)
    return layout_launcher(contract) or scale_launcher(contract) or gemm_launcher(contract)
