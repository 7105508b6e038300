"""ml_dtypes' conversions. They run on the CPU whatever the target."""

from collections.abc import Callable, Iterator
from typing import Any

from bitparity.conformance.engine.declaring import implements
from bitparity.reference.formats.table import FORMATS, Format

FLOAT_FORMATS = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1", "e2m3", "e3m2", "e8m0", "bf16")


def kernels(device: str) -> Iterator[Callable[..., Any]]:
    dtypes = ["float32", "float16", "bfloat16", "float64"]
    for name in FLOAT_FORMATS:
        yield from conversions(FORMATS[name], dtypes, name="ml_dtypes", framework="numpy")


def conversions(format: Format, dtypes: list[str], **keywords: Any) -> Iterator[Callable[..., Any]]:
    """`astype` to the format and back, for any framework whose arrays take ml_dtypes' types."""
    overflow = "saturate" if format.nan_code is None else "nonfinite"
    cast = implements(f"cast/{format.name}", overflow=overflow, dtypes=dtypes, **keywords)
    yield cast(lambda x: x.astype(format.dtype))
    decode = implements(f"decode/{format.name}", **keywords)
    yield decode(lambda codes: codes.view(format.dtype).astype("float32"))
