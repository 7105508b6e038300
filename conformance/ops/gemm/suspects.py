"""Suspects for the GEMMs: what happens to the operands, to the scales and after the sum."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import FLOAT32, INT32, Port
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.inputs.far_scales import LARGE_SCALE
from bitparity.conformance.ops.gemm import block_scaled, weight_only
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.block_scaled import BlockScaledGemm
from bitparity.conformance.ops.gemm.ports import as_given
from bitparity.conformance.ops.gemm.scaled import ScaledGemm
from bitparity.conformance.ops.gemm.serving_suspects import serving_suspects
from bitparity.conformance.ops.gemm.sums import tf32
from bitparity.conformance.ops.gemm.sums.epilogue import ACTIVATIONS, Epilogue, rounded, through
from bitparity.conformance.ops.gemm.sums.problem import SCALE_ORDERS, Problem, ends_of, hull
from bitparity.conformance.ops.gemm.weight_only import WeightOnlyGemm
from bitparity.conformance.ops.suspects import (
    changing,
    convention,
    misread,
    other_layouts,
    same_size,
)
from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.casts import decode
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.layouts.packing import unpack

_TILES = (32, 64, 128, 256, 512)
# From each index along an axis, and that axis's length, to the index that is read instead.
_NEIGHBOURS: dict[str, Callable[[Array, int], Array]] = {
    "the next {}": lambda at, count: (at + 1) % count,
    "the previous {}": lambda at, count: (at - 1) % count,
    "the next {}, if there is one": lambda at, count: np.minimum(at + 1, count - 1),
    "the previous {}, if there is one": lambda at, count: np.maximum(at - 1, 0),
    "the first {}": lambda at, count: 0 * at,
    "the previous {}, for the last one only": lambda at, count: np.minimum(at, max(count - 2, 0)),
}
# What one element of an input covers along each axis: a single line, or a block.
_UNITS = {
    "K": ("k", "block along K"),
    "M": ("row", "block of rows"),
    "N": ("column", "block of columns"),
}


@dataclass(frozen=True, kw_only=True)
class _FaultyEpilogue(Epilogue):
    """It multiplies each sum by anything between its `gains`, and may spoil the result."""

    gains: tuple[float, ...] = ()
    through_float32: bool = False
    rounding: str = "nearest_even"
    spoil: Callable[[Array], Array] = np.asarray

    @np.errstate(all="ignore")
    def values(self, sums: Interval, problem: Problem, order: str) -> dict[str, Interval]:
        if self.gains:
            scaled = hull(*(end * gain for end in ends_of(sums) for gain in self.gains))
            sums = scaled.open_where(sums.is_open)
        sums = through(sums, FLOAT32) if self.through_float32 else sums
        return super().values(sums, problem, order)

    def codes(self, values: Array, format: Format) -> Array:
        return np.asarray(rounded(self.spoil(values), format, self.rounding))


def with_faulty_epilogue(contract: Gemm, **faults: Any) -> Gemm:
    return replace(contract, epilogue=_FaultyEpilogue(**vars(contract.epilogue) | faults))


def _shared_suspects(contract: Gemm) -> Iterator[Suspect]:
    yield from _epilogue_suspects(contract)
    yield from _operand_suspects(contract)
    yield from serving_suspects(contract)
    for port in contract.signature.logical[2:]:
        if port.name not in ("pre_activation", "rows"):
            yield from _side_input_suspects(contract, port)


def _operand_suspects(contract: Gemm) -> Iterator[Suspect]:
    signature, names = contract.signature, contract.signature.input_names[:2]

    def without_k(kept: Callable[[int], int], inputs: Inputs) -> Inputs:
        depth, along_k = signature.shape_of(inputs)[-1], signature.along(len(signature.dims) - 1)
        changed = {name: inputs[name].copy() for name in names}
        for name, array in changed.items():
            np.moveaxis(array, along_k[name][0], 0)[max(kept(depth), 0) :] = 0
        return inputs | changed

    def tail(text: str, kept: Callable[[int], int]) -> Suspect:
        return Suspect("dropped-k-tail", "tail", text, contract, partial(without_k, kept))

    for tile in _TILES:
        text = f"it drops the tail of K, past the last whole tile of {tile}"
        yield tail(text, partial(lambda size, depth: depth // size * size, tile))
    for count in (1, 8, 16, *_TILES[:3]):
        text = f"it drops the last {count} of K"
        yield tail(text, partial(lambda size, depth: depth - size, count))

    def flushed(chosen: list[str], inputs: Inputs) -> Inputs:
        formats = dict(zip(names, contract.formats(inputs[names[0]].dtype), strict=True))
        changed = {name: inputs[name].copy() for name in chosen if formats[name].kind == "float"}
        for name, array in changed.items():
            array[np.abs(array.astype(np.float32)) < 2.0 ** formats[name].emin] = 0
        return inputs | changed

    for chosen in (names, names[:1], names[1:]):
        text = f"subnormal {'operands' if chosen is names else f'values of {chosen[0]}'}"
        text += " are flushed to zero"
        yield Suspect("flushed-operands", "subnormals", text, contract, partial(flushed, chosen))


def _side_input_suspects(contract: Gemm, port: Port) -> Iterator[Suspect]:
    """A scale, zero point or addend that is left out, or read from the wrong place."""
    name, is_scale = port.name, "scale" in port.name
    kind = "scale" if is_scale else name.replace("_", "-").removesuffix("s")

    def fault(cause: str, text: str, change: Callable[[Array], Array]) -> Suspect:
        return Suspect(cause, name, text, contract, changing(name, change))

    def moved(axis: int, source: Callable[[Array, int], Array], array: Array) -> Array:
        count = array.shape[axis]
        return array.take(source(np.arange(count), count), axis) if count else array

    yield fault(
        f"{kind}-ignored", f"it ignores {name}", np.ones_like if is_scale else np.zeros_like
    )
    if is_scale:
        yield fault("scale-inverted", f"it divides by {name}", lambda scale: 1 / scale)
        text = f"a large {name} becomes inf, as when a loader folds a power of two into it"
        yield fault("scale-overflows", text, _overflowed)
    if contract.signature.experts:
        text = f"it uses the first expert's {name} for every expert"
        yield fault(f"first-expert-{kind}", text, partial(moved, 0, _NEIGHBOURS["the first {}"]))
    along = filter(None, (port.axis_along(dim) for dim in port.dims if dim in _UNITS))
    for at, axis in along if name != "c" else ():
        for words, source in _NEIGHBOURS.items():
            text = f"it reads {name} from {words.format(_UNITS[axis.dim][axis.per > 1])}"
            yield fault(f"neighbour-{kind}", text, partial(moved, at, source))


def _overflowed(scales: Array) -> Array:
    return np.where(scales > LARGE_SCALE, np.inf, scales).astype(scales.dtype)


def _epilogue_suspects(contract: Gemm) -> Iterator[Suspect]:
    epilogue = contract.epilogue

    def changed(**fields: Any) -> Gemm:
        return replace(contract, epilogue=replace(epilogue, **fields))

    blank = with_faulty_epilogue(contract, spoil=np.zeros_like)
    yield Suspect("all-zero-output", "gain", "its output is all zeros", blank)
    text = "the output is truncated, not rounded to nearest"
    truncating = with_faulty_epilogue(contract, rounding="toward_zero")
    yield Suspect("output-truncated", "rounding", text, truncating)
    if epilogue.bias and "amax" not in contract.signature.output_names:
        other = (
            "after_rounding" if epilogue.bias_applied == "before_rounding" else "before_rounding"
        )
        text = f"the bias is added {other.replace('_', ' ')} to the output's type"
        yield convention("bias_applied", other, text, changed(bias_applied=other))
    if epilogue.activation != "identity":
        for name in ACTIVATIONS:
            is_alike = name.endswith("gelu") or not (
                epilogue.gradient or epilogue.saves_pre_activation
            )
            if name != epilogue.activation and is_alike:
                text = f"its activation is {name}"
                yield convention("activation", name, text, changed(activation=name))
        if epilogue.math == "libm":
            text = "its activation is no more exact than with tanh.approx"
            yield convention("math", "approx", text, changed(math="approx"))
    if (declared := contract.summation.scale_order) != "any":
        for order in [name for name in reversed(SCALE_ORDERS) if name != declared]:
            summation = replace(contract.summation, scale_order=order)
            text = f"it multiplies a sum by its scales {SCALE_ORDERS[order]}"
            yield convention("scale_order", order, text, replace(contract, summation=summation))


@suspects_for.register
def _scaled_suspects(contract: ScaledGemm) -> Iterator[Suspect]:
    if contract.d_format is INT32:
        lossy = with_faulty_epilogue(contract, through_float32=True)
        yield Suspect("sum-through-float32", "sum", "its sums pass through float32", lossy)
    for port in contract.signature.inputs[:2]:
        name, format = port.name, get_format(port.format)
        for other in same_size(format):
            if format.bits == 8 and other.kind == format.kind == "float":
                read = partial(lambda f, to, x: decode(bits_of(as_given(x, f)), to), format, other)
                text = f"it reads {name} as {other.name}"
                misreading = contract.with_options(**{f"{name}_format": other.name})
                yield Suspect(f"read-as-{other.name}", name, text, misreading, changing(name, read))
    for rounding, words in tf32.ROUNDINGS.items() if contract.tf32_rounding else ():
        is_too_loose = rounding == "any" and contract.summation.fixes_bits("tf32")
        if rounding != contract.tf32_rounding and not is_too_loose:
            changed = contract.with_options(tf32_rounding=rounding)
            yield convention("tf32_rounding", rounding, f"operands become TF32 {words}", changed)
    yield from _shared_suspects(contract)


@suspects_for.register
def _weight_suspects(contract: WeightOnlyGemm) -> Iterator[Suspect]:
    options = contract.options
    has_float_zeros = options.zero_points == "float"
    applies = {
        "output": not (options.group or has_float_zeros),
        "weights_then_zero": has_float_zeros,
    }
    for place, text in weight_only.SCALE_PLACES.items():
        if place != options.scale_applied and applies.get(place, True):
            yield convention(
                "scale_applied", place, text, contract.with_options(scale_applied=place)
            )
    if options.zero_points == "integer":
        for step in (1, -1):
            shifted = changing("zero_points", partial(lambda by, z: z.astype(np.int16) + by, step))
            text = f"every zero point is off by {step:+d}, as between GPTQ's two formats"
            yield Suspect("zero-point-offset", "zero_points", text, contract, shifted)

    def stored(inputs: Inputs) -> Storage:
        return Storage(contract.element, inputs["weight"].shape, contract.layout)

    for layout in other_layouts(contract.layout, contract.element, "code_layout"):
        if (layout.bits or 8, layout.word) == (contract.element.bits, contract.layout.word):
            text = f"it reads the weights as {layout.name}"
            suspect = convention("layout", layout.name, text, contract)
            yield replace(suspect, prepare=misread("weight", stored, layout))
    yield from _shared_suspects(contract)


@suspects_for.register
def _block_suspects(contract: BlockScaledGemm) -> Iterator[Suspect]:
    for place, text in block_scaled.SCALE_PLACES.items():
        if place != contract.options.scale_applied:
            yield convention(
                "scale_applied", place, text, contract.with_options(scale_applied=place)
            )

    def read_as(layout_name: str, inputs: Inputs) -> Inputs:
        changed = {}
        for name in ("a_scale", "b_scale") if contract.a.scale else ("b_scale",):
            buffer = contract.single.port(name).argument(inputs[name], {}).reshape(-1)
            changed[name] = unpack(buffer, layout_name, inputs[name].shape).astype(np.float32)
        return inputs | changed

    for layout in other_layouts(contract.scale_layout, contract.scale_format, "scale_layout"):
        if not layout.bits and not contract.scale_layout.bits:
            text = f"it reads the scales as {layout.name}"
            suspect = convention("scale_layout", layout.name, text, contract)
            yield replace(suspect, prepare=partial(read_as, layout.name))
    yield from _shared_suspects(contract)
