"""Running checksums of a check's calls, by which `bitparity diff` sees that bits have changed."""

import zlib

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.reference.base.arrays import Array, row_major

_SAMPLED = 256


def with_codes(digest: str, codes: Array) -> str:
    return _extended(digest, row_major(codes).reshape(-1).view(np.uint8).data)


def with_inputs(digest: str, inputs: Inputs) -> str:
    """A sample tells other seeds, profiles and tensors apart, at a fraction of the cost."""
    for array in inputs.values():
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        sample = flat[:: array.size // _SAMPLED | 1]
        digest = _extended(digest, f"{array.dtype.char}{array.shape}".encode() + sample.tobytes())
    return digest


def _extended(digest: str, more: bytes | memoryview) -> str:
    return f"{zlib.crc32(more, int(digest or '0', 16)):08x}"
