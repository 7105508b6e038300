"""The few calls beyond torch that checking a Python kernel makes on a GPU, NVIDIA's or AMD's.

They go through ctypes, so that they need no package.
"""

import ctypes
from functools import cache

import torch

from bitparity.reference.base.errors import SetupError


@cache
def _library() -> ctypes.CDLL:
    # Looking through torch's own module finds the copy of HIP that torch is linked with.
    return ctypes.CDLL(torch._C.__file__ if torch.version.hip else "libcuda.so.1")


def _call(on_cuda: str, on_rocm: str, *arguments: object) -> None:
    name = on_rocm if torch.version.hip else on_cuda
    if status := getattr(_library(), name)(*arguments):
        raise SetupError(f"the GPU's driver refuses {name}, with error {status}.")


def version() -> str:
    if torch.version.hip:
        return f"HIP {torch.version.hip}"
    number = ctypes.c_int()
    _library().cuDriverGetVersion(ctypes.byref(number))
    return f"CUDA {number.value // 1000}.{number.value % 1000 // 10}"


def fill(address: int, byte: int, size: int, stream: torch.cuda.Stream) -> None:
    """Memory of the current GPU that no tensor owns."""
    arguments = ctypes.c_void_p(address), ctypes.c_ubyte(byte), ctypes.c_size_t(size)
    _call("cuMemsetD8Async", "hipMemsetD8Async", *arguments, ctypes.c_void_p(stream.cuda_stream))


def hold_up(stream: torch.cuda.Stream, microseconds: int) -> None:
    """The driver's own thread sleeps, since a spinning kernel would keep other workers waiting."""
    sleep, time = ctypes.CDLL(None).usleep, ctypes.c_size_t(microseconds)
    _call("cuLaunchHostFunc", "hipLaunchHostFunc", ctypes.c_void_p(stream.cuda_stream), sleep, time)
