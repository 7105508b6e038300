"""What somebody else's `.cu` file needs in order to compile on either target."""

import re
from functools import cache
from pathlib import Path

_STAND_INS = Path(__file__).parent / "standard"
_DYNAMIC_SHARED = re.compile(
    r"extern\s+__shared__\s+(?:__align__\(\d+\)\s+)?([\w:<> ]+?)\s+(\w+)\s*\[\s*\]\s*;"
)
_HOST_HEADERS = (
    "math.h",
    "stdint.h",
    "algorithm",
    "cfloat",
    "cmath",
    "cstdint",
    "cstring",
    "limits",
)
_CUDA_HEADERS = ("cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h")
# Lets a file leave out its host code, which neither target can compile.
_MARKER = "#define BITPARITY 1\n"


@cache
def cuda_folders() -> tuple[str, ...]:
    """Where CUDA's headers are, from its wheels or from an installed toolkit."""
    try:
        from cuda.pathfinder import find_nvidia_header_directory
    except ImportError:
        return ()
    found = (find_nvidia_header_directory(library) for library in ("cudart", "cccl", "nvcc"))
    return tuple(dict.fromkeys(folder for folder in found if folder))


def gpu_folders() -> tuple[str, ...]:
    return (*cuda_folders(), str(_STAND_INS))


def for_gpu(source: str) -> str:
    """Like nvcc, gives every file the fixed-width integers and the types that `T` can stand for."""
    headers = ("stdint.h", "cuda_fp16.h", "cuda_bf16.h") if cuda_folders() else ()
    return _MARKER + _includes(headers) + source


def for_host(source: str) -> str:
    """Library headers go first, so that the shim's macros do not reach into them."""
    headers = (*_HOST_HEADERS, *(_CUDA_HEADERS if cuda_folders() else ()))
    pointed = _DYNAMIC_SHARED.sub(
        r"\1* \2 = static_cast<\1*>(bitparity_host::grid->dynamic_shared);", source
    )
    return _MARKER + _includes(headers) + pointed


def _includes(headers: tuple[str, ...]) -> str:
    return "".join(f"#include <{header}>\n" for header in headers)
