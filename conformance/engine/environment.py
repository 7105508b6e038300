"""What a run ran on."""

import os
import platform
import sys
from functools import cache
from importlib import metadata

import torch

from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.settings import Settings
from bitparity.device.runtime.foreign import cuda_folders
from bitparity.device.runtime.packages import require_torch
from bitparity.device.runtime.targets import describe_gpu, get_target
from bitparity.reports.model.record import Environment, now

# Names the tool, in a worker that was started under one.
SANITIZER = "BITPARITY_SANITIZER"

_ALWAYS = ("bitparity", "torch", "numpy", "ml_dtypes")
# Distributions by the module whose presence shows that a kernel may have used them.
_IF_IMPORTED = {
    name.replace("-", "_"): name
    for name in (
        "triton",
        "torchao",
        "gguf",
        "compressed-tensors",
        "bitsandbytes",
        "jax",
        "vllm",
        "sglang",
        "transformer-engine",
    )
} | {"sgl_kernel": "sglang-kernel", "flashinfer": "flashinfer-python", "deep_gemm": "deep_gemm"}


def machine_of(kernel: Kernel) -> dict[str, str]:
    """Raises if the packages that the kernel needs are not there."""
    require_torch()
    machine = _machine(kernel.target, kernel.is_cuda_source)
    if kernel.is_cuda_source and not _is_ours(kernel):
        cuda_folders()
    return machine


def _is_ours(kernel: Kernel) -> bool:
    return kernel.origin.startswith("in-tree:")


@cache
def _machine(target: str, is_cuda_source: bool) -> dict[str, str]:
    if is_cuda_source:
        return get_target(target).describe()
    device = torch.device(target)
    return (
        describe_gpu(device.index) if device.type == "cuda" else {"processor": platform.machine()}
    )


@cache
def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        # A copy within another package, as vLLM has of DeepGEMM, is no distribution.
        return str(getattr(sys.modules.get(distribution), "__version__", "unknown"))


def environment_of(kernel: Kernel, settings: Settings) -> Environment:
    used = [*_ALWAYS, *(name for module, name in _IF_IMPORTED.items() if module in sys.modules)]
    has_caveat = _is_ours(kernel) or kernel.target == "host"
    caveat = get_target(kernel.target).caveat() if has_caveat else None
    return Environment(
        started=now(),
        target=kernel.target,
        profile=settings.profile.name,
        seed=settings.seed,
        machine=machine_of(kernel),
        versions={"python": platform.python_version(), **{name: _version(name) for name in used}},
        caveats=[caveat] if caveat else [],
        sanitizer=os.environ.get(SANITIZER, ""),
    )
