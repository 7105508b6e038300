"""The tests that cover each file, cheapest first.

A key lists patterns for the end of a file's path, without its suffix, and the first key that fits
counts. So a folder's `*` comes after its exceptions, and covers a new or renamed file.

A step is a path under `tests/`, or a pattern for the ids of the shipped suite's quick claims.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

_CASTS = ("^(cast|decode)/(e4m3fn|e2m1|bf16|fp16|e8m0):", "^(cast|decode)/")
_TUNED = r"quantize/(mxfp4\.(floor|even|trtllm)|nvfp4\.(torchao|te|trtllm)|fp4_|mxfp8_e4m3\.r?ceil)"
_GENERAL = r"quantize/.*\.(gguf|ft|ct|bnb.*|vllm.*|te|gptq|awq|triton|sglang|torchao.*)\b"
_ANY_RECIPE = (r"quantize/(q4_1|int4\.ft|nvfp4\.ct)", "recipes/test_general_kernel.py", _GENERAL)
_FUSED = ("^fused/", "fused/test_any_recipe.py")
_GEMMS = ("^gemm/", "gemms/test_gemm_contracts.py")
_WEIGHT_ONLY = ("^gemm/weight_only", "tensor_cores/test_weight_only_mma.py")
_LARGE = "recipes/test_large_arrays.py"
_ROUNDINGS = "device/test_roundings.py"
_PACKS = "pack/(row_major|nibbles|scale_)"

# The host target cannot compile fp8_wgmma.cu, nor any of the PTX in the other two.
GPU_ONLY = ("fp8_wgmma.cu", "hopper_instructions.cuh", "warp_instructions.cuh")

KERNELS = {
    "encode software_encode formats": (
        *_CASTS,
        _ROUNDINGS,
        _TUNED,
        _ANY_RECIPE[1],
        _LARGE,
        "^fused/cast",
    ),
    "rounding": (_ROUNDINGS, "^cast/e5m2"),
    "division": ("device/test_division.py", "^quantize/(fp8_row.vllm|nf4.bnb)"),
    "instructions": (_TUNED, "^fused/", "^scale/"),
    "quantize elements": (
        f"^{_TUNED}|^quantize/(q4_0|nvfp4_16|nvfp4_stoch|fp8_row.vllm)",
        *(_ANY_RECIPE[1], _LARGE, "layouts/test_quantizers_in_layouts.py"),
    ),
    "dequantize": (f"^de{_TUNED}",),
    "recipes": (_TUNED, *_ANY_RECIPE),
    "tensor_scale": ("tensor_scale-computed",),
    "quantize_cells": ("^quantize/(.*row.vllm|fp8_tensor.te|fp8_128x128.deep)", _LARGE),
    "column_blocks": ("quantize/(int4.gptq|int8.ft|fp8_128x1.deepgemm)", _LARGE),
    "layouts": (_PACKS, "^(de)?quantize/.*scale_128x4"),
    "repack streams": (f"{_PACKS}|stream_6bit|int3|ft.sm80", "layouts/test_tiles.py"),
    "containers": ("pack/gguf",),
    "gptq": ("^checkpoint/", "scales/test_scale_options.py"),
    "scale/* graphcore": ("^scale/", "scales"),
    "scaled_cast": ("^fused/(cast|gelu)[:+]", "fused/test_training.py"),
    "transpose column_sums": ("^fused/.*transpose", "fused/test_training.py"),
    "norm_backward": ("^fused/.*backward", "fused/test_training.py"),
    "row_cast": ("^fused/(layer|rms)norm(_plain)?:", "fused/test_any_recipe.py"),
    "row_quantize": ("^fused/.*quantize", "fused/test_any_recipe.py"),
    "fused/* runs": _FUSED,
    "activations": ("^fused/.*(gelu|silu)", *_WEIGHT_ONLY),
    "weight_only_* warp_twins": (*_WEIGHT_ONLY, "tensor_cores/test_probe.py"),
    "probe": ("tensor_cores/test_probe.py",),
    "stats/*": ("^stats/", "statistics"),
    "extremes": ("^stats/", "quantize/(int4.gptq|fp8_128x1.deepgemm)", _LARGE),
    "attention/*": ("^attention/", "attention/test_attention_arguments.py"),
    "cache/*": ("^cache/", "caches"),
    "moe/*": ("^moe/", "moe"),
    "cast/*": _CASTS,
    "quantize/*": _ANY_RECIPE,
    "layout/*": ("pack/(?!gguf)",),
    "gemm/*": _GEMMS,
    "common/*": (_CASTS[0], _TUNED, "^fused/cast", _PACKS),
}

_CODES = ("reference/test_casts.py", "reference/test_quantize.py")
_LIMITS = "reference/test_limits.py"
_RECIPES = (
    _LIMITS,
    *(f"recipes/test_{name}.py" for name in ("worked_values", "recordings", "library_defects")),
    *("layouts/test_layout_docs.py", "reference/test_quantize.py"),
    *("recipes/test_double_quantization.py", "recipes/test_live_libraries.py"),
)

REFERENCE = {
    "formats/level_tables": _RECIPES,
    "base/* formats/*": (*_CODES, *_CASTS, "layouts/test_using_layouts.py"),
    "te graphcore recipes/tensor_scale_rules": (_LIMITS, "^scale/", "scales"),
    "recipes/statistics bounds/statistics": ("statistics",),
    "recipes/quantizer": (*_RECIPES, "^fused/cast", "fused/test_training.py"),
    "recipes/libraries/*": ("reference/test_trtllm.py", *_RECIPES),
    "recipes/*": _RECIPES,
    "layouts/containers": ("layouts/test_containers.py", "pack/gguf"),
    "layouts/*": (
        *(f"layouts/test_{name}.py" for name in ("recorded_layouts", "worked_offsets")),
        *(f"layouts/test_{name}.py" for name in ("using_layouts", "containers", "bijections")),
        *("layouts/test_layout_docs.py", "pack/"),
    ),
    "gemm/*": (_LIMITS, "gemms/test_matmul.py", _GEMMS[0]),
    "bounds/attention caches/attention caches/batches": ("attention", "^attention/"),
    "caches/*": ("caches", "^cache/"),
    "moe/*": ("moe", "^moe/"),
    "bounds/sums": ("gemms/test_sum_bounds.py", "gemms/test_gates.py"),
    "bounds/*": ("fused/test_intervals.py", "fused/test_tightness.py", "^fused/"),
    "double_quantization": ("recipes/test_double_quantization.py",),
    "trtllm": ("reference/test_trtllm.py",),
    "gptq": ("^checkpoint/", "layouts/test_using_layouts.py", "layouts/test_recorded_layouts.py"),
}


def kernel_files(root: Path) -> list[Path]:
    return [path for path in root.glob("device/kernels/*/*") if path.name not in GPU_ONLY]


def reference_files(root: Path) -> list[Path]:
    return [path for path in root.glob("reference/**/*.py") if path.stem != "__init__"]


def steps_for(path: Path, table: Mapping[str, Sequence[str]]) -> Sequence[str]:
    for patterns, steps in table.items():
        if any(map(path.with_suffix("").match, patterns.split())):
            return steps
    raise SystemExit(f"{path} has no tests; name some in benchmarks/mutation/covering.py.")
