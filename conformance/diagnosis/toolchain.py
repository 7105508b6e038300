"""A fault of the user's tools and not of the kernel, shown by calling it with the tool mended."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bitparity.conformance.calling.examination import Examination, Observation
from bitparity.conformance.diagnosis.evidence import Finding, observe_all
from bitparity.reference.base.arrays import Array
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import get_format

_INTERPRETER = "triton.runtime.interpreter"
_TRITON_FORMATS = {
    "fp8e4nv": "e4m3fn",
    "fp8e5": "e5m2",
    "bf16": "bf16",
    "fp16": "fp16",
    "fp32": "fp32",
}
_TEXT = (
    "Triton's interpreter converts to FP8 and bfloat16 wrongly; with a GPU's conversion in its "
    "place the kernel is right here, so check it on a GPU"
)


def toolchain_fault(examination: Examination, seen: Observation) -> Finding | None:
    interpreter = sys.modules.get(_INTERPRETER)
    if not hasattr(interpreter, "_convert_float") or examination.kernel.device != "cpu":
        return None
    with _converting_as_a_gpu(interpreter) as converted:
        mended = observe_all(examination, [seen.case])
    is_right = converted and mended and not mended[0].mismatches
    # It may also have been right by luck, as a race can be.
    if is_right and any(each.mismatches for each in observe_all(examination, [seen.case])):
        return Finding("triton-interpreter-cast", _TEXT)
    return None


@contextmanager
def _converting_as_a_gpu(interpreter: Any) -> Iterator[list[object]]:
    """Gives the types that are converted to, which are none if the kernel is not Triton's."""
    converted: list[object] = []
    own: Callable[..., Array] = interpreter._convert_float

    def convert(data: Array, source: Any, target: Any, rounding: Any) -> Array:
        names = [_TRITON_FORMATS.get(each.name) for each in (source, target)]
        if None in names or source.primitive_bitwidth <= target.primitive_bitwidth:
            return own(data, source, target, rounding)
        converted.append(target)
        wide, narrow = map(get_format, names)
        return encode(
            decode(data.view(wide.code_dtype), wide),
            narrow,
            rounding="toward_zero" if getattr(rounding, "name", "") == "RTZ" else "nearest_even",
            overflow="saturate" if narrow.bits == 8 else "nonfinite",
        )

    interpreter._convert_float = convert
    try:
        yield converted
    finally:
        interpreter._convert_float = own
