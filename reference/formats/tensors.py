"""`encode` and `decode` for torch tensors too, as operators that torch's tracers keep whole.

torch is never imported here: whoever has a tensor has imported it already.
"""

import sys
from functools import wraps
from typing import Any

from bitparity.reference.base.errors import InputError
from bitparity.reference.formats import casts
from bitparity.reference.formats.table import get_format

# The operators last as long as their library does.
_LIBRARIES: list[Any] = []


@wraps(casts.encode)
def encode(x: Any, format: object, **how: Any) -> Any:
    if not _is_tensor(x):
        return casts.encode(x, format, **how)
    rounding, overflow = how.pop("rounding", "nearest_even"), how.pop("overflow", None)
    if how:
        raise InputError(f"{', '.join(how)} cannot be given with a tensor; pass a NumPy array.")
    return _operators().encode(x.detach(), get_format(format).name, rounding, overflow)


@wraps(casts.decode)
def decode(codes: Any, format: object) -> Any:
    if not _is_tensor(codes):
        return casts.decode(codes, format)
    return _operators().decode(codes, get_format(format).name)


def _is_tensor(x: object) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def _operators() -> Any:
    torch = sys.modules["torch"]
    if not _LIBRARIES:
        _LIBRARIES.append(_library(torch))
    return torch.ops.bitparity


def _library(torch: Any) -> Any:
    def encoded(x: Any, format: str, rounding: str, overflow: str | None) -> Any:
        values = (x.float() if x.is_floating_point() and x.itemsize < 4 else x).cpu().numpy()
        codes = casts.encode(values, format, rounding=rounding, overflow=overflow)
        return torch.from_numpy(codes).to(x.device)

    def decoded(codes: Any, format: str) -> Any:
        return torch.from_numpy(casts.decode(codes.cpu().numpy(), format)).to(codes.device)

    def like_codes(x: Any, format: str, *rules: Any) -> Any:
        return x.new_empty(x.shape, dtype=getattr(torch, get_format(format).code_dtype.name))

    def like_values(codes: Any, format: str) -> Any:
        return codes.new_empty(codes.shape, dtype=torch.float32)

    library = torch.library.Library("bitparity", "FRAGMENT")
    library.define("encode(Tensor x, str format, str rounding, str? overflow) -> Tensor")
    library.define("decode(Tensor codes, str format) -> Tensor")
    for name, compute, shape in (("encode", encoded, like_codes), ("decode", decoded, like_values)):
        library.impl(name, compute, "CompositeExplicitAutograd")
        library.impl(name, shape, "Meta")
    return library
