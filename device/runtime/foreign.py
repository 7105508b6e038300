"""What somebody else's `.cu` file needs in order to compile on either target."""

import re
from functools import cache
from pathlib import Path

from bitparity.device.runtime.packages import cuda_module, missing_cuda

_STAND_INS = Path(__file__).parents[1] / "standard"
_DYNAMIC_SHARED = re.compile(
    r"extern\s+__shared__\s+(?:__align__\(\d+\)\s+)?([\w:<> ]+?)\s+(\w+)\s*\[\s*\]\s*;"
)
_C_HEADERS = ("math.h", "stdint.h")
_CPP_HEADERS = ("algorithm", "cfloat", "cmath", "cstdint", "cstring", "limits")
_CUDA_HEADERS = ("cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h")
_ONE_HEADER_OF_EACH_PACKAGE = ("cuda_fp16.h", "cuda/std/cstdint", "crt/host_defines.h")
# Lets a file leave out its host code, which neither target can compile.
_MARKER = "#define BITPARITY 1\n"


@cache
def cuda_folders() -> tuple[str, ...]:
    """Where CUDA's headers are, from its wheels or from an installed toolkit."""
    find = cuda_module("pathfinder").find_nvidia_header_directory
    folders = tuple(dict.fromkeys(filter(None, map(find, ("cudart", "cccl", "nvcc")))))
    for header in _ONE_HEADER_OF_EACH_PACKAGE:
        if not any(Path(folder, header).is_file() for folder in folders):
            raise missing_cuda(f"CUDA's header {header} is not installed")
    return folders


def gpu_folders() -> tuple[str, ...]:
    return (*cuda_folders(), str(_STAND_INS))


def for_gpu(source: str) -> str:
    """Like nvcc, gives every file the fixed-width integers and the types that `T` can stand for."""
    return _MARKER + _includes(("stdint.h", "cuda_fp16.h", "cuda_bf16.h")) + source


def for_host(source: str) -> str:
    """Library headers go first, so that the shim's macros do not reach into them."""
    pointed = _DYNAMIC_SHARED.sub(
        r"\1* \2 = static_cast<\1*>(bitparity_host::grid->dynamic_shared);", source
    )
    return _MARKER + _includes((*_C_HEADERS, *_CPP_HEADERS, *_CUDA_HEADERS)) + pointed


def _includes(headers: tuple[str, ...]) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)
