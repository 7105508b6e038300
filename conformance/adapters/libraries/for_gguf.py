"""The gguf package's block quantisers and dequantisers. They run on the CPU whatever the target."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gguf

from bitparity.conformance.engine.declaring import implements
from bitparity.reference import Quantized, pack, recipe, unpack
from bitparity.reference.base.arrays import Array

_TYPES = ("q8_0", "q4_0", "q4_1", "mxfp4")


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    # The bytes are split with bitparity's GGUF layouts, which have contracts of their own.
    keywords: dict[str, Any] = {"name": "gguf", "framework": "numpy", "code_layout": "row_major"}
    for name in _TYPES:
        yield implements(f"quantize/{name}.gguf", dtypes=["float32"], **keywords)(
            partial(_quantize, name)
        )
        yield implements(f"dequantize/{name}.gguf", **keywords)(partial(_dequantize, name))
    for name in (*_TYPES, "q4_k", "q6_k"):
        claim = implements(f"dequantize/gguf.{name}", name="gguf", framework="numpy")
        yield claim(partial(gguf.dequantize, qtype=gguf.GGMLQuantizationType[name.upper()]))


def _quantize(name: str, x: Array) -> list[Array]:
    blocks = gguf.quantize(x, gguf.GGMLQuantizationType[name.upper()])
    q: Any = unpack(blocks, f"gguf.{name}", x.shape)
    return [field for field in (q.codes, q.scales, q.zero_points) if field is not None]


def _dequantize(name: str, codes: Array, scales: Array, zero_points: Array | None = None) -> Any:
    blocks = pack(Quantized(codes, scales, recipe(f"{name}.gguf"), zero_points), f"gguf.{name}")
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])
