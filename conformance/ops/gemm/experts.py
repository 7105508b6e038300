"""A GEMM for each expert. Every input gains a first axis, and `rows` says how many rows count."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, any_zero
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import INT32, Port
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.ops.gemm.ports import GemmSignature, unpacked
from bitparity.reference.base.arrays import Array, Shape

EMPTY = "empty experts of d"
PADDING = "padding of d"
# Of the rows, for each expert. Among many, one is hot, and empty ones come first and in runs.
_SHARES = ((1, 0.9), (0.7, 0, 1, 0.01, 0), (0, 0.05, 0, 0, 1, 0.01, 0.1, 0))


def stacked(each: list[Inputs], shape: Shape) -> Inputs:
    count, rows, *_ = shape
    shares = np.resize(next((each for each in _SHARES if count <= len(each)), _SHARES[-1]), count)
    inputs = {name: np.stack([one[name] for one in each])[:count] for name in each[0]}
    return inputs | {"rows": np.ceil(shares * rows).astype(np.int32)}


def one_of_them(inputs: Inputs, expert: int) -> Inputs:
    """Its inputs, cut to its own rows."""
    own = {name: array[expert, ...] for name, array in inputs.items() if name != "rows"}
    return own | {name: own[name][: inputs["rows"][expert]] for name in ("a", "a_scale")}


def fullest_product(inputs: Inputs, d: Array) -> tuple[Inputs, Array]:
    """The inputs and the part of `d` of the expert with the most rows, if there are experts."""
    if "rows" not in inputs:
        return inputs, d
    expert = int(inputs["rows"].argmax())
    return one_of_them(inputs, expert), d[expert, : inputs["rows"][expert]]


def allowed_padding(zeros: Allowed, rows: Array) -> Iterator[Allowed]:
    """For the rows past an expert's own: of experts that have some, and then of empty ones."""
    is_past, is_empty = ~own_rows(rows, zeros.expected.shape[1]), (rows == 0)[:, None]
    for label, where in ((PADDING, is_past & ~is_empty), (EMPTY, is_past & is_empty)):
        if where.any() and zeros.expected.size:
            padding = replace(zeros, label=label, judged=where[..., None])
            yield padding.also(True, any_zero, opens=False)


def own_rows(rows: Array, most: int) -> Array:
    """[experts, most]: whether a row counts."""
    return np.asarray(np.arange(most) < rows[:, None])


def spread(array: Array, rows: Array, most: int) -> Array:
    """From the experts' rows end to end, to a matrix for each with zeros up to `most` rows."""
    padded = np.zeros((len(rows), most, array.shape[1]), array.dtype)
    padded[own_rows(rows, most)] = array
    return padded


def padded(single: GemmSignature) -> GemmSignature:
    """The signature for `experts=True`."""
    rows = Port("rows", (), INT32, "how many rows each expert has", counts="M")
    return replace(single, inputs=(*single.inputs, rows)).for_experts()


@dataclass(frozen=True, kw_only=True, eq=False)
class Contiguous(GemmSignature):
    """The experts' rows lie end to end in the arguments, and are `padded` in the logical inputs.

    A layout pads each expert's scales alone.
    """

    padded: GemmSignature

    @staticmethod
    def of(single: GemmSignature) -> "Contiguous":
        whole = padded(single)
        a, b, a_scale, *others, _, d = (
            replace(port, axes=port.axes[1:], note="expert after expert")
            if "M" in port.dims
            else port
            for port in (*whole.inputs, *whole.outputs)
        )
        offsets = Port("offsets", ("experts",), INT32, "the row at which each expert ends")
        inputs = a, b, a_scale, *others, offsets
        return Contiguous(
            dims=whole.dims,
            inputs=inputs,
            outputs=(d,),
            parts=whole.inputs,
            operands=2,
            padded=whole,
        )

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        stored = self.padded.storage(inputs)["d"]
        return {"d": replace(stored, shape=(int(inputs["rows"].sum()), stored.shape[-1]))}

    def arguments(self, inputs: Inputs) -> tuple[Array, ...]:
        def argument(port: Port) -> Array:
            array = inputs[port.name]
            if "M" not in port.dims:
                return port.argument(array, {})
            matrices = [matrix[:count] for matrix, count in zip(array, inputs["rows"], strict=True)]
            parts = [port.argument(m, {}) for m in matrices or [array.reshape(0, array.shape[2])]]
            is_flat = port.name == "a_scale" and port.layout and port.layout.name != "row_major"
            return np.concatenate(parts, axis=None if is_flat else 0)

        return (*map(argument, self.inputs[:-1]), np.cumsum(inputs["rows"], dtype=np.int32))

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        a, b, buffer, *others, ends = map(np.asarray, arguments)
        ends = ends.reshape(-1)
        rows = np.diff(ends, prepend=ends.dtype.type(0))
        if a.ndim != 2 or (rows < 0).any() or rows.sum() != len(a) or ends.dtype.kind != "i":
            raise WrongSignature(
                f"a has shape {list(a.shape)} and offsets is {ends.tolist()[:8]}, but a must be "
                "a matrix, and the offsets integers that rise to its number of rows"
            )
        port, most = self.port("a_scale"), int(rows.max(initial=0))
        assert port.layout
        _, blocks = port.shape(self.inputs[0].sizes_in(a))
        shapes = [(int(count), blocks) for count in rows]
        stops = np.cumsum([math.prod(port.layout.buffer_shape(each)) for each in shapes], dtype=int)
        parts = zip(np.split(buffer.reshape(-1), stops[:-1]), shapes, strict=False)
        read = [unpacked("a_scale", part, port.layout, shape) for part, shape in parts]
        scales = port.values_in(np.concatenate(read or [buffer.reshape(0, blocks)]))
        a_scale = port.argument(spread(scales, rows, most), {})
        return self.padded.inputs_from([spread(a, rows, most), b, a_scale, *others, rows])
