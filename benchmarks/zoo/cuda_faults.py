"""Faults made by editing one line of a real `.cu` kernel: an in-tree one, or the example."""

import atexit
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bitparity.conformance import cuda_kernel
from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.device.runtime.program import KERNEL_FOLDER
from bitparity.device.runtime.targets import get_target
from zoo.specimen import Specimen

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE, EXAMPLE_CONTRACT = "cuda_mxfp8.cu", "quantize/mxfp8_e4m3.floor"
EXAMPLE_LAUNCH = "quantize<T><<<ceil_div(numel, 256), 256>>>(x, codes, scales, numel)"
SWIZZLED = {"scale_layout": "scale_128x4"}


def edited_copy(folder: Path, file: str, old: str, new: str) -> Path:
    copy = Path(tempfile.mkdtemp(prefix="bitparity-zoo-"))
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    source = (copy / file).read_text()
    if source.count(old) != 1:
        raise LookupError(f"{file} holds {old!r} {source.count(old)} times, not once")
    (copy / file).write_text(source.replace(old, new))
    return copy


def in_tree(
    kind: str,
    name: str,
    contract: str,
    edit: tuple[str, str, str],
    *causes: str,
    gpu: bool = False,
    **options: Any,
) -> Specimen:
    only = {"only": options.pop("only")} if "only" in options else {}

    def build() -> Callable[..., Any]:
        target = get_target("cuda" if gpu else "host")
        kernel = in_tree_kernel(contract, options, target, edited_copy(KERNEL_FOLDER, *edit))
        assert kernel is not None
        return kernel.function

    return Specimen(
        f"cu-{name}",
        kind,
        contract,
        build,
        causes,
        {"device": "cuda" if gpu else "cpu", **options, **only},
        gpu,
    )


def in_example(
    kind: str, name: str, old: str, new: str, *causes: str, gpu: bool = False
) -> Specimen:
    def build() -> Callable[..., Any]:
        return cuda_kernel(
            edited_copy(EXAMPLES, EXAMPLE, old, new) / EXAMPLE, EXAMPLE_CONTRACT, EXAMPLE_LAUNCH
        )

    keywords = {"device": "cuda" if gpu else "cpu", "dtypes": ["bfloat16"]}
    return Specimen(f"cu-{name}", kind, EXAMPLE_CONTRACT, build, causes, keywords, gpu)


FP4 = "quantize/mxfp4.floor"

FAULTS = [
    in_tree(
        "rounding",
        "ties-away",
        "cast/e4m3fn",
        ("common/software_encode.cuh", "return kHalf - 1 + odd;", "return kHalf;"),
        "rounding=ties_away",
    ),
    in_tree(
        "rounding",
        "ties-down",
        "cast/e5m2",
        ("common/software_encode.cuh", "return kHalf - 1 + odd;", "return kHalf - 1;"),
        "rounding=ties_toward_zero",
    ),
    in_tree(
        "overflow/NaN",
        "e2m1-unclamped",
        FP4,
        ("common/encode.cuh", "kTwoTo23Bits + 7", "kTwoTo23Bits + 8"),
        "overflow",
        "infinity",
    ),
    in_tree(
        "overflow/NaN",
        "amax-drops-nan",
        FP4,
        (
            "common/instructions.cuh",
            "is_nan(a) || is_nan(b) ? quiet_nan() : fmaxf(a, b)",
            "fmaxf(a, b)",
        ),
        "nan",
        "nan-block",
    ),
    in_tree(
        "fn vs fnuz",
        "fnuz-keeps-sign",
        "cast/e4m3fnuz",
        ("common/encode.cuh", "negative = kFnuz ?", "negative = false ?"),
        "negative-zero",
    ),
    in_tree(
        "fn vs fnuz",
        "fnuz-nan-decoded",
        "decode/e5m2fnuz",
        ("common/formats.cuh", "&& code == f.nan) return", "&& false) return"),
        "nan-code",
    ),
    in_tree(
        "scale rule",
        "rceil-as-ceil",
        "quantize/mxfp4.rceil",
        ("quantize/recipes.cuh", "~__float_as_uint(element_max) & kMantissa", "kMantissa"),
        "scale_rule=ceil",
    ),
    in_tree(
        "scale rule",
        "short-shuffle",
        FP4,
        (
            "quantize/quantize.cu",
            "1; distance < kLanes; distance *= 2) {\n      v.amax",
            "2; distance < kLanes; distance *= 2) {\n      v.amax",
        ),
        "amax:without-second-half",
        "periodic-columns",
    ),
    in_tree(
        "op order",
        "amax-of-scaled",
        "fused/cast",
        ("fused/scaled_cast.cu", "fabsf(value));", "fabsf(value * multiplier));"),
        "amax-after-scaling",
    ),
    in_tree(
        "scale rule",
        "expert-0-scale",
        "quantize/nvfp4.te",
        ("quantize/quantize.cu", "tensor_scales[expert]", "tensor_scales[0]"),
        "first-expert-scale",
        experts=True,
    ),
    in_tree(
        "packing/layout",
        "nibbles-swapped",
        "dequantize/mxfp4.floor",
        ("quantize/dequantize.cu", "4 * (i % 2)", "4 * (1 - i % 2)"),
        "code_layout=nibbles_high_first",
    ),
    in_tree(
        "padding",
        "padding-not-cleared",
        FP4,
        ("quantize/quantize.cu", "matrix.clear_padding(scales, experts);", ""),
        "unwritten-padding",
        **SWIZZLED,
    ),
    in_tree(
        "empty/unwritten",
        "tail-not-stored",
        "cast/e5m2",
        ("common/pieces.cuh", "if (i < left) array[", "if (false) array["),
        "unwritten-output",
    ),
    in_tree(
        "out of bounds",
        "tail-stored-whole",
        "cast/e5m2",
        ("common/pieces.cuh", "if (i < left) array[", "array["),
        "out-of-bounds-write",
    ),
    in_tree(
        "out of bounds",
        "tail-loaded-whole",
        "fused/cast",
        ("common/pieces.cuh", "if (i < left) tail", "if (left > 0) tail"),
        "stray-read",
    ),
    in_tree(
        "race",
        "no-barrier-on-host",
        "fused/cast",
        ("common/pieces.cuh", "  __syncthreads();\n", ""),
        "nondeterministic",
    ),
    in_example("subnormal/zero sign", "scale-floor", "- 8, 0);", "- 8, 1);", "scale_min=2**-126"),
    in_example(
        "overflow/NaN", "no-saturation", "__NV_SATFINITE", "__NV_NOSAT", "overflow=nonfinite"
    ),
    in_example("fn vs fnuz", "wrong-fp8", "__NV_E4M3", "__NV_E5M2", "wrong-encoding"),
    in_example(
        "tail/shape",
        "last-warp-dropped",
        "if (index >= count)",
        "if (index + 32 >= count)",
        "unwritten-output",
        "last-elements",
    ),
    in_example(
        "out of bounds", "no-bounds-check", "if (index >= count) return;", "", "out-of-bounds-write"
    ),
    in_tree(
        "index limit",
        "index-in-32-bits",
        "cast/e4m3fn",
        (
            "cast/cast.cu",
            "if (piece * kPiece >= count) return;",
            "if (uint32(piece * kPiece) >= (count & 0x7FFFFFFF)) return;",
        ),
        "index-limit",
        gpu=True,
        only="large",
    ),
    in_tree(
        "index limit",
        "grid-of-65535",
        FP4,
        ("common/pieces.cuh", "int64(blockIdx.x) * (turns", "int64(blockIdx.x % 65535) * (turns"),
        "index-limit",
        gpu=True,
        only="large",
    ),
    in_tree(
        "race",
        "no-barrier",
        "fused/cast",
        ("common/pieces.cuh", "  __syncthreads();\n", ""),
        "nondeterministic",
        gpu=True,
    ),
]
