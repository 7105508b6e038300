"""Suspects for the GEMMs: what happens to the operands, to the scales and after the sum."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.ops.gemm import block_scaled, weight_only
from bitparity.conformance.ops.gemm.arguments import as_given
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.block_scaled import BlockScaledGemm
from bitparity.conformance.ops.gemm.scaled import ScaledGemm
from bitparity.conformance.ops.gemm.sums import tf32
from bitparity.conformance.ops.gemm.sums.epilogue import ACTIVATIONS, INT32
from bitparity.conformance.ops.gemm.sums.problem import SCALE_ORDERS
from bitparity.conformance.ops.gemm.weight_only import WeightOnlyGemm
from bitparity.conformance.ops.suspects import changing, convention, misread, other_layouts
from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.formats.casts import decode
from bitparity.reference.formats.table import FORMATS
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
    "k": ("k", "block along K"),
    "m": ("row", "block of rows"),
    "n": ("column", "block of columns"),
}


def gemm_suspects(contract: Gemm) -> Iterator[Suspect]:
    match contract:
        case ScaledGemm():
            yield from _format_suspects(contract)
        case WeightOnlyGemm():
            yield from _weight_suspects(contract)
        case BlockScaledGemm():
            yield from _block_suspects(contract)
    yield from _epilogue_suspects(contract)
    yield from _operand_suspects(contract)
    for name in contract.axes:
        if "scale" in name or name in ("zero_points", "bias", "c"):
            yield from _side_input_suspects(contract, name)


def _operand_suspects(contract: Gemm) -> Iterator[Suspect]:
    names = list(contract.axes)[:2]

    def without_k(kept: Callable[[int], int], inputs: Inputs) -> Inputs:
        depth = contract.shape_of(inputs)[-1]
        changed = {name: inputs[name].copy() for name in names}
        for name, array in changed.items():
            k_axis = contract.experts + contract.axes[name].index(("k", 1))
            np.moveaxis(array, k_axis, 0)[max(kept(depth), 0) :] = 0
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


def _side_input_suspects(contract: Gemm, name: str) -> Iterator[Suspect]:
    """A scale, zero point or addend that is left out, or read from the wrong place."""
    is_scale = "scale" in name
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
    if contract.experts:
        text = f"it uses the first expert's {name} for every expert"
        yield fault(f"first-expert-{kind}", text, partial(moved, 0, _NEIGHBOURS["the first {}"]))
    for place, (axis, each) in enumerate(contract.axes[name] if name != "c" else ()):
        for words, source in _NEIGHBOURS.items() if axis else ():
            text = f"it reads {name} from {words.format(_UNITS[axis][each > 1])}"
            yield fault(f"neighbour-{kind}", text, partial(moved, contract.experts + place, source))


def _epilogue_suspects(contract: Gemm) -> Iterator[Suspect]:
    epilogue = contract.epilogue

    def changed(**fields: Any) -> Gemm:
        return replace(contract, epilogue=replace(epilogue, **fields))

    yield Suspect("all-zero-output", "gain", "its output is all zeros", changed(blank=True))
    text = "the output is truncated, not rounded to nearest"
    yield Suspect("output-truncated", "rounding", text, changed(rounding="toward_zero"))
    if epilogue.bias and contract.output_ports[-1].name != "amax":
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


def _format_suspects(contract: ScaledGemm) -> Iterator[Suspect]:
    if contract.d_format is INT32:
        lossy = replace(contract, epilogue=replace(contract.epilogue, through_float32=True))
        yield Suspect("sum-through-float32", "sum", "its sums pass through float32", lossy)
    for name, format in (("a", contract.a_format), ("b", contract.b_format)):
        for other in FORMATS.values():
            if (
                other != format
                and other.bits == format.bits == 8
                and other.kind == format.kind == "float"
            ):
                read = partial(lambda f, to, x: decode(bits_of(as_given(x, f)), to), format, other)
                fields: dict[str, Any] = {f"{name}_format": other}
                text = f"it reads {name} as {other.name}"
                misreading = replace(contract, **fields)
                yield Suspect(f"read-as-{other.name}", name, text, misreading, changing(name, read))
    for rounding, words in tf32.ROUNDINGS.items() if contract.tf32_rounding else ():
        is_too_loose = rounding == "any" and contract.summation.fixes_bits("tf32")
        if rounding != contract.tf32_rounding and not is_too_loose:
            changed = replace(contract, tf32_rounding=rounding)
            yield convention("tf32_rounding", rounding, f"operands become TF32 {words}", changed)


def _weight_suspects(contract: WeightOnlyGemm) -> Iterator[Suspect]:
    has_float_zeros = contract.zero_points == "float"
    applies = {
        "output": not (contract.group or has_float_zeros),
        "weights_then_zero": has_float_zeros,
    }
    for place, text in weight_only.SCALE_PLACES.items():
        if place != contract.scale_applied and applies.get(place, True):
            epilogue = replace(contract.epilogue, rounds_before_scaling=place == "output")
            changed = replace(contract, scale_applied=place, epilogue=epilogue)
            yield convention("scale_applied", place, text, changed)
    if contract.zero_points == "integer":
        for step in (1, -1):
            shifted = changing("zero_points", partial(lambda by, z: z.astype(np.int16) + by, step))
            text = f"every zero point is off by {step:+d}, as between GPTQ's two formats"
            yield Suspect("zero-point-offset", "zero_points", text, contract, shifted)

    def stored(inputs: Inputs) -> Storage:
        return Storage(contract.element, inputs["weight"].shape, contract.layout)

    for layout in other_layouts(contract.layout, contract.element, "code_layout"):
        if (layout.bits or 8, layout.word) == (contract.element.bits, contract.layout.word):
            suspect = convention(
                "layout", layout.name, f"it reads the weights as {layout.name}", contract
            )
            yield replace(suspect, prepare=misread("weight", stored, layout))


def _block_suspects(contract: BlockScaledGemm) -> Iterator[Suspect]:
    for place, text in block_scaled.SCALE_PLACES.items():
        if place != contract.scale_applied:
            yield convention("scale_applied", place, text, replace(contract, scale_applied=place))

    def read_as(layout_name: str, inputs: Inputs) -> Inputs:
        changed = {}
        for name in ("a_scale", "b_scale"):
            buffer = contract.argument(name, inputs[name]).reshape(-1)
            changed[name] = unpack(buffer, layout_name, inputs[name].shape).astype(np.float32)
        return inputs | changed

    for layout in other_layouts(contract.scale_layout, contract.a.scale, "scale_layout"):
        if not layout.bits and not contract.scale_layout.bits:
            text = f"it reads the scales as {layout.name}"
            suspect = convention("scale_layout", layout.name, text, contract)
            yield replace(suspect, prepare=partial(read_as, layout.name))
    if contract.experts and contract.padding == "zero":
        text = "rows past an expert's own are not zero"
        yield convention("padding", "any", text, replace(contract, padding="any"))
