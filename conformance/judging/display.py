"""Numbers as a failure message shows them: value, code and bit fields."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from bitparity.conformance.core.codes import is_code
from bitparity.conformance.core.plan import Case, Inputs
from bitparity.conformance.core.ports import Port
from bitparity.conformance.core.signature import Signature
from bitparity.reference.base.arrays import Array, Shape, bits_of, ceil_div, chunks
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import Format, get_format
from bitparity.reports.model.record import Failure, InputSummary, Line

_FLOAT64 = Format(name="fp64", bits=64, mantissa_bits=52, bias=1023, source="IEEE 754")
_SHOWN_AT_MOST = 8


def value_text(value: Array | float) -> str:
    """The shortest text that names the value; float32 unless it needs float64."""
    with np.errstate(all="ignore"):
        wide = float(value)
        narrow = np.float32(wide)
    if np.isnan(wide):
        return "NaN"
    # The shortest float32 text of 2**-10 would hide that it is exact.
    return repr(wide) if len(repr(wide)) <= 14 or float(narrow) != wide else str(narrow)


def code_line(label: str, format: Format, code: Array, note: str = "") -> Line:
    number = int(code)
    if not is_code(format, np.asarray(number)):
        return Line(label=label, value="no code", code=f"{number & 0xFF:#04x}", note="stray bits")
    value = decode(np.asarray(number, format.code_dtype), format)
    text = (
        str(number) if format.kind == "integer" and not format.mantissa_bits else value_text(value)
    )
    return _line(label, text, format, number, note)


def value_line(label: str, value: Array, note: str = "") -> Line:
    """A line for one element of a float or integer array, in that array's own type."""
    element = np.asarray(value)
    if _are_codes(element):
        return Line(label=label, value=str(element), code=f"{int(bits_of(element)):#x}", note=note)
    format = _FLOAT64 if element.dtype == np.float64 else get_format(element.dtype)
    return _line(label, value_text(element), format, int(bits_of(element)), note)


def range_line(label: str, interval: Interval, index: Shape) -> Line:
    """A line for one element's value without error, with the float32 range around it."""
    rounded = interval.rounded()
    low, high = (value_text(end[index]) for end in (rounded.low, rounded.high))
    note = "" if low == high else f"may be {low} to {high}"
    return value_line(label, rounded.value[index].astype(np.float32), note)


def _line(label: str, value: str, format: Format, code: int, note: str) -> Line:
    pattern = code % (1 << format.bits)
    bits = f"{pattern:0{format.bits}b}"
    if format.kind == "float":
        bits = f"{bits[0]} {bits[1 : 1 + format.exponent_bits]} {bits[1 + format.exponent_bits :]}"
    hexadecimal = f"0x{pattern:0{ceil_div(format.bits, 4)}x}"
    return Line(
        label=label, value=value, format=format.name, code=hexadecimal, bits=bits, note=note
    )


def place_on_grid(value: Array, format: Format) -> str:
    """Where a value lies among the format's own."""
    with np.errstate(invalid="ignore"):
        wide = np.asarray(value, np.float64)
    if not np.isfinite(wide):
        return ""
    below, above = (
        float(decode(encode(wide, format, rounding=direction, overflow="saturate"), format))
        for direction in ("down", "up")
    )
    if below == above:
        return f"exact in {format.name}" if below == wide else f"outside {format.name}'s range"
    middle = (below + above) / 2
    where = (
        "exactly halfway"
        if wide == middle
        else "nearer the former"
        if wide < middle
        else "nearer the latter"
    )
    return f"between {value_text(below)} and {value_text(above)}, {where}"


def is_placed_on_grid(line: Line) -> bool:
    """Whether the line's note is from `place_on_grid`, so that its value is about to be rounded."""
    return line.note.startswith(("between ", "exact in ", "outside "))


def input_failure(signature: Signature, case: Case, mode: str) -> Failure:
    """A failure that lists the arguments as the kernel got them."""
    passed = {port.held_as or port.name for port in signature.inputs}
    # The logical inputs that are joined into one argument.
    parts = {name: array for name, array in case.inputs.items() if name not in passed}
    summaries = []
    for port, argument in zip(signature.inputs, signature.arguments(case.inputs), strict=True):
        name = port.held_as or port.name
        if port.name in signature.not_passed:
            continue
        logical = {name: case.inputs[name]} if name in case.inputs else parts
        summaries.append(_summarize(port, argument, logical))
    label = case.label if mode == "plain" else f"{case.label}; {mode}"
    return Failure(case=label, inputs=summaries)


def _summarize(port: Port, argument: Array | Shape, logical: Inputs) -> InputSummary:
    """Packed bytes say little, so the elements that they hold are shown in their place."""
    if isinstance(argument, tuple):
        line = Line(label="[]", value=str(argument))
        return InputSummary(name=port.name, dtype="tuple", shape=[], nonzero=1, shown=[line])
    is_moved = port.layout and port.layout.name != "row_major"
    is_bytes = argument.dtype == np.uint8
    is_encoded = is_bytes and (len(logical) > 1 or not all(map(_are_codes, logical.values())))
    arrays, packed_from = {"": argument}, ""
    if (is_moved or is_encoded) and len(logical) > 1:
        arrays = logical
        packed_from = " and ".join(f"{name} {list(each.shape)}" for name, each in logical.items())
    elif is_moved or is_encoded:
        (held,) = logical.values()
        kind = f"{port.format.name} " if port.format else ""
        kind += "codes" if _are_codes(held) else "values"
        arrays, packed_from = {"": held}, f"{kind} {list(held.shape)}"
    lines = (line for name, array in arrays.items() for line in _nonzero_lines(name, array))
    return InputSummary(
        name=port.name,
        dtype=argument.dtype.name,
        shape=list(argument.shape),
        packed_from=packed_from,
        nonzero=sum(int(np.count_nonzero(bits_of(array))) for array in arrays.values()),
        shown=list(islice(lines, _SHOWN_AT_MOST)),
    )


def _are_codes(array: Array) -> bool:
    return array.dtype.kind in "iub"


def _nonzero_lines(name: str, array: Array) -> Iterator[Line]:
    flat = array.reshape(-1)
    for part in chunks(flat.size):
        for at in part.start + np.flatnonzero(bits_of(flat[part])):
            index = [int(i) for i in np.unravel_index(at, array.shape)]
            yield value_line(f"{name}{index}", flat[at])
