"""The cuda target: launching on torch's current stream."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from bitparity.device.runtime.nvrtc import checked, compile_for
from bitparity.device.runtime.packages import cuda_module
from bitparity.device.runtime.program import Program
from bitparity.reference.base.errors import SetupError

_SHARED_BYTES_WITHOUT_ASKING = 48 * 1024
_TENSOR_MAP_BYTES = 128


@cache
def architecture(index: int) -> str:
    """From Hopper on, the "a" variant, which alone has the chip's special instructions."""
    if torch.version.hip:
        # ROCm reports a compute capability too, and gfx90a's is Hopper's.
        return str(torch.cuda.get_device_properties(index).gcnArchName).partition(":")[0]
    major, minor = torch.cuda.get_device_capability(index)
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


def architecture_of(device: torch.device) -> str:
    return architecture(device.index) if device.type == "cuda" else "host"


def is_nvidia(device: torch.device) -> bool:
    """A ROCm torch calls its GPUs "cuda" too."""
    return device.type == "cuda" and not torch.version.hip


def require_nvidia() -> None:
    if torch.version.hip:
        raise SetupError(
            f"torch {torch.__version__} is a ROCm build, and .cu kernels need an NVIDIA GPU; "
            "run them on the CPU, with target 'host' or device 'cpu'."
        )


@cache
def limits(index: int) -> tuple[int, int]:
    """How many multiprocessors there are, and the most shared memory that a block may have."""
    driver = _driver()
    most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    processors = torch.cuda.get_device_properties(index).multi_processor_count
    return processors, checked(driver.cuDeviceGetAttribute, most, index)[0]


def launch(
    program: Program,
    entry: str,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Sequence[np.generic],
    shared_bytes: int,
    index: int,
    starts_early: bool,
) -> None:
    driver = _driver()
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes = shared_bytes
    if starts_early and (attributes := _early_start(index)):
        config.attrs, config.numAttrs = attributes, len(attributes)
    slots = [ctypes.create_string_buffer(argument.tobytes()) for argument in arguments]
    pointers = (ctypes.c_void_p * len(slots))(*map(ctypes.addressof, slots))
    with _made_current(index):
        kernel = _kernel(program, entry, index, shared_bytes > _SHARED_BYTES_WITHOUT_ASKING)
        config.hStream = torch.cuda.current_stream().cuda_stream
        checked(driver.cuLaunchKernelEx, config, kernel, ctypes.addressof(pointers), 0)


@cache
def _early_start(index: int) -> list[Any]:
    """The attributes of a programmatic dependent launch, which came with Hopper."""
    driver = _driver()
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return [attribute] if torch.cuda.get_device_capability(index) >= (9, 0) else []


def tensor_map(matrix: torch.Tensor, box_rows: int) -> np.void:
    """For moving boxes of `box_rows` rows by 128 bytes, swizzled, to or from a dense matrix."""
    driver = _driver()
    size, (rows, columns) = matrix.element_size(), matrix.shape
    with _made_current(matrix.device.index):
        (encoded,) = checked(
            driver.cuTensorMapEncodeTiled,
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}"),
            2,
            matrix.data_ptr(),
            [driver.cuuint64_t(columns), driver.cuuint64_t(rows)],
            [driver.cuuint64_t(columns * size)],
            [driver.cuuint32_t(128 // size), driver.cuuint32_t(box_rows)],
            [driver.cuuint32_t(1), driver.cuuint32_t(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return np.void(ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES))


def _driver() -> Any:
    require_nvidia()
    return cuda_module("bindings.driver")


@contextmanager
def _made_current(index: int) -> Iterator[None]:
    with torch.cuda.device(index):
        # torch makes its context current lazily, and the driver API needs it now.
        checked(_driver().cuCtxSetCurrent, _context(index))
        yield


@cache
def _context(index: int) -> Any:
    """The primary context, which is torch's too."""
    return checked(_driver().cuDevicePrimaryCtxRetain, index)[0]


@cache
def _kernel(program: Program, entry: str, index: int, with_all_shared_memory: bool) -> int:
    driver = _driver()
    library, symbols = _library(program, architecture(index))
    kernel = int(checked(driver.cuLibraryGetKernel, library, symbols[entry].encode())[0])
    if with_all_shared_memory:
        names = driver.CUfunction_attribute
        (static,) = checked(
            driver.cuKernelGetAttribute, names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel, index
        )
        dynamic = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuKernelSetAttribute, dynamic, limits(index)[1] - static, kernel, index)
    return kernel


@cache
def _library(program: Program, target_architecture: str) -> tuple[Any, dict[str, str]]:
    compiled = compile_for(program, target_architecture)
    (library,) = checked(_driver().cuLibraryLoadData, compiled.code, [], [], 0, [], [], 0)
    return library, compiled.symbols
