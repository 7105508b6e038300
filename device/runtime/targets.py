"""Where the in-tree kernels run: `cuda`, `cuda:N` or `host`."""

import platform
import re
from dataclasses import dataclass

import torch

from bitparity.device.runtime import driver, gpu, host
from bitparity.device.runtime.nvrtc import nvrtc_version
from bitparity.reference.base.errors import SetupError, unknown_name

# The architectures on which this project has run all of its kernels as they are now.
RUN_ON_HARDWARE = ("sm_90a",)


@dataclass(frozen=True)
class Target:
    name: str
    device: torch.device

    def describe(self) -> dict[str, str]:
        """What a report says about this target. Raises if it cannot build kernels."""
        if self.device.type == "cpu":
            return {"processor": platform.machine(), "compiler": host.compiler_version()}
        gpu.require_nvidia()
        return describe_gpu(self.device.index) | {"compiler": nvrtc_version()}

    def caveat(self) -> str | None:
        if self.device.type == "cpu":
            return "The CUDA sources were compiled for the CPU. This run says nothing about a GPU."
        architecture = gpu.architecture(self.device.index)
        if architecture in RUN_ON_HARDWARE:
            return None
        return (
            f"bitparity's own kernels have not all been run on {architecture} before, so a "
            "failure may be theirs and not the GPU's."
        )


def describe_gpu(index: int) -> dict[str, str]:
    return {
        "gpu": torch.cuda.get_device_name(index),
        "architecture": gpu.architecture(index),
        "driver": driver.version(),
    }


def get_target(name: str = "auto") -> Target:
    """ "auto" is the first GPU if torch sees one, and the host otherwise."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "host"
    if name == "host":
        return Target("host", torch.device("cpu"))
    matched = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)
    if matched is None:
        raise unknown_name("target", name, ("auto", "cuda", "cuda:N", "host"))
    index = int(matched[1] or 0)
    require_gpu("target", name, index, "host")
    return Target(f"cuda:{index}", torch.device("cuda", index))


def require_gpu(argument: str, value: str, index: int, without_one: str) -> None:
    count = torch.cuda.device_count()
    if count == 0:
        tool = "amd-smi" if torch.version.hip else torch.version.cuda and "nvidia-smi"
        why = f"sees none (try {tool})" if tool else "is a CPU build"
        raise SetupError(
            f"{argument} is {value!r}, but there is no GPU: torch {torch.__version__} {why}. "
            f"Use {without_one!r} to run on the CPU."
        )
    if index >= count:
        raise SetupError(f"{argument} is {value!r}, but the GPUs are cuda:0 to cuda:{count - 1}.")
