"""Arrays between NumPy, torch and the kernel's framework.

Every argument is first a torch tensor, so that views, guard bands and streams are built once.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from bitparity.conformance.core.storage import WrongSignature
from bitparity.reference.base.arrays import Array, DType
from bitparity.reference.base.errors import SetupError

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a dtype that every torch operation supports."""
    integers = _INTEGERS[tensor.element_size()]
    return tensor if tensor.dtype == integers else tensor.view(integers)


@cache
def _torch_dtype(dtype: DType) -> torch.dtype:
    return torch.uint8 if dtype == ml_dtypes.uint4 else getattr(torch, dtype.name, torch.uint8)


@cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(np.uint8 if name == "float4_e2m1fn_x2" else getattr(ml_dtypes, name, name))


def tensor_from(array: Array) -> torch.Tensor:
    """A CPU copy. Codes of a type that torch lacks become plain bytes."""
    if array.dtype == ml_dtypes.int4:
        array = array.astype(np.int8)
    copied = torch.empty(array.shape, dtype=_torch_dtype(array.dtype))
    integers = as_integers(copied).numpy()
    integers[...] = array.view(integers.dtype)
    return copied


def array_view(tensor: torch.Tensor) -> Array:
    """A CPU tensor's memory and strides, in the NumPy or ml_dtypes type of the same name."""
    return as_integers(tensor.detach().resolve_neg()).numpy().view(numpy_dtype(tensor.dtype))


def array_from(tensor: torch.Tensor) -> Array:
    """A row-major copy. NumPy's memory has huge pages, and so fills twice as fast as torch's."""
    if tensor.is_cpu:
        return np.array(array_view(tensor), order="C")
    integers = as_integers(tensor.detach().resolve_neg())
    array = np.empty(tensor.shape, numpy_dtype(integers.dtype))
    torch.from_numpy(array).copy_(integers)
    return array.view(numpy_dtype(tensor.dtype))


def output_from(tensor: torch.Tensor) -> Array:
    """A copy with the same strides, since those of a view tell where its elements lie."""
    return _with_strides_of(tensor, array_from(tensor))


def outputs_from(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    """`output_from` for each, in one copy from each GPU: every copy waits for a turn there."""
    arrays = {name: array_from(each) for name, each in tensors.items() if each.is_cpu}
    for device in {each.device for each in tensors.values() if not each.is_cpu}:
        arrays |= copied_together({n: t for n, t in tensors.items() if t.device == device})
    return {name: _with_strides_of(tensor, arrays[name]) for name, tensor in tensors.items()}


def copied_together(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    """Row-major copies of tensors that are on one device."""
    # With the widest elements first, each array starts at a multiple of their size.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    joined = torch.cat([_bytes_of(tensors[name]) for name in names]).cpu().numpy()
    arrays: dict[str, Array] = {}
    for name in names:
        arrays[name] = np.ndarray(tensors[name].shape, numpy_dtype(tensors[name].dtype), joined)
        joined = joined[arrays[name].nbytes :]
    return arrays


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    dense = as_integers(tensor.detach().resolve_neg()).contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _with_strides_of(tensor: torch.Tensor, array: Array) -> Array:
    strides = tuple(step * array.itemsize for step in tensor.stride())
    if strides == array.strides or not array.size:
        return array
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    memory = np.zeros(reach + 1, array.dtype)
    view: Array = np.ndarray(array.shape, array.dtype, memory.view(np.uint8), strides=strides)
    view[...] = array
    return view


def any_tensor(value: object) -> torch.Tensor:
    """What a kernel of any framework returned, sharing its memory where that is possible."""
    if isinstance(value, torch.Tensor):
        return value
    if hasattr(value, "__cuda_array_interface__") and type(value).__module__.startswith("cupy"):
        array: Any = value
        dtype = getattr(torch, array.dtype.name, torch.uint8)
        return from_dlpack(array.view(f"i{array.dtype.itemsize}")).view(dtype)
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float32)
    if not hasattr(value, "__array__"):
        raise WrongSignature(f"it returned {type(value).__name__} where an array belongs")
    host = np.asarray(value)
    if host.dtype.kind not in "iufV" or host.itemsize not in _INTEGERS:
        raise WrongSignature(f"it returned an array of {host.dtype}")
    shareable = host.flags.writeable and min(host.strides, default=0) >= 0
    return torch.from_numpy(host) if shareable and host.dtype.isbuiltin == 1 else tensor_from(host)


def _to_jax(tensor: torch.Tensor) -> Any:
    import jax

    platform = "gpu" if tensor.is_cuda else "cpu"
    return jax.device_put(array_from(tensor), jax.devices(platform)[tensor.device.index or 0])


def _to_cupy(tensor: torch.Tensor) -> Any:
    import cupy

    dtype = numpy_dtype(tensor.dtype)
    return cupy.from_dlpack(as_integers(tensor)).view(dtype)


def _cupy_on_torch_stream() -> AbstractContextManager[Any]:
    import cupy

    current = torch.cuda.current_stream()
    # CuPy 14 deprecates the older way.
    stream: AbstractContextManager[Any] = (
        cupy.cuda.Stream.from_external(current)
        if hasattr(cupy.cuda.Stream, "from_external") and hasattr(current, "__cuda_stream__")
        else cupy.cuda.ExternalStream(current.cuda_stream)
    )
    return stream


def _always_compiled() -> AbstractContextManager[Any]:
    """Our shapes and views use up torch.compile's 8 variants, after which it would run eagerly."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    config = torch._dynamo.config
    scope: AbstractContextManager[Any] = config.patch(
        recompile_limit=max(config.recompile_limit, config.accumulated_recompile_limit)
    )
    return scope


@dataclass(frozen=True)
class Framework:
    """`sees_memory` is false if the kernel gets copies, and so never meets our views or streams."""

    module: str
    wrap: Callable[[torch.Tensor], Any]
    sees_memory: bool = True
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext

    def require(self) -> None:
        try:
            __import__(self.module)
        except ImportError as error:
            raise SetupError(f"framework is {self.module!r}, but {error}; install it.") from None


FRAMEWORKS = {
    "torch": Framework("torch", lambda tensor: tensor, scope=_always_compiled),
    "numpy": Framework("numpy", array_view, scope=lambda: np.errstate(all="ignore")),
    "jax": Framework("jax", _to_jax, sees_memory=False),
    "cupy": Framework("cupy", _to_cupy, scope=_cupy_on_torch_stream),
}
