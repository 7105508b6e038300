"""A GEMM for each expert, on top of the signature and the rules of one product.

Every logical input gains a first axis, and `rows` says how many of a's rows each expert has. Those
lie along M, or along K where a is stored as [K, M], as for a weight gradient.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed, any_zero
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import INT32, Port
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.ops.gemm.ports import GemmSignature
from bitparity.conformance.ops.row_counts import own_rows, require_counts, uneven_counts
from bitparity.reference.base.arrays import Array, Shape

Stages = Callable[[Inputs, Observed], Iterator[Allowed]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Grouped(GemmSignature):
    """Arguments are stacked and padded, or else the experts' rows are `contiguous`.

    Either way a layout places each expert's part alone.
    """

    single: GemmSignature
    contiguous: bool
    # The dimension of a's rows.
    split: str

    @staticmethod
    def of(single: GemmSignature, contiguous: bool) -> "Grouped":
        split = "K" if single.inputs[0].transposed else "M"

        def as_passed(port: Port) -> Port:
            axes = port.axes[::-1] if port.transposed and port.layout is None else port.axes
            port = replace(port, axes=axes, transposed=port.transposed and bool(port.layout))
            if contiguous and split in port.dims:
                return replace(port, note="expert after expert")
            return replace(port, axes=("experts", *axes))

        rows = Port("rows", ("experts",), INT32, "how many rows each expert has", counts=split)
        offsets = Port("offsets", ("experts",), INT32, "the row at which each expert ends")
        stacked = single.for_experts()
        return Grouped(
            dims=stacked.dims,
            inputs=(*map(as_passed, single.inputs), offsets if contiguous else rows),
            outputs=tuple(map(as_passed, single.outputs)),
            parts=(*stacked.inputs, rows),
            dtypes=single.dtypes,
            operands=single.operands,
            single=single,
            contiguous=contiguous,
            split=split,
        )

    def _is_ragged(self, port: Port) -> bool:
        return self.contiguous and self.split in port.dims

    def _is_flat(self, port: Port) -> bool:
        """Whether it holds block scales in a buffer in which no expert's rows show."""
        layout = port.layout
        if layout is None or port.name in self.input_names[:2] or len(port.dims) < 2:
            return False
        return layout.name != "row_major" if self._is_ragged(port) else len(layout.dimensions) == 1

    def stacked(self, each: Sequence[Inputs], shape: Shape) -> Inputs:
        """Inputs of a shape, from those of each expert. Padded rows may have any count."""
        at = list(self.dims).index(self.split)
        counts = uneven_counts(shape[0], shape[at])
        if self.contiguous or self.split == "K":
            counts = counts + -counts % self.dims[self.split]
        inputs = {name: np.stack([one[name] for one in each])[: shape[0]] for name in each[0]}
        return inputs | {"rows": np.minimum(counts, shape[at])}

    def one(self, inputs: Inputs, expert: int) -> Inputs:
        """Its inputs, cut to its own rows."""
        own = {name: inputs[name][expert, ...] for name in self.single.input_names}
        dim = list(self.single.dims).index(self.split)
        return self.single.cropped(own, dim, slice(inputs["rows"][expert]))

    def place(self, output: str, inputs: Inputs, expert: int) -> tuple[Any, ...]:
        """Where an expert's part lies in an output that is padded."""
        has_rows = self.split in self.single.port(output).dims
        return expert, slice(inputs["rows"][expert]) if has_rows else ...

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        stored = super().storage(inputs)
        for port in filter(self._is_ragged, self.outputs):
            shape = int(inputs["rows"].sum()), *stored[port.name].shape[1:]
            stored[port.name] = replace(stored[port.name], shape=shape)
        return stored

    def arguments(self, inputs: Inputs) -> tuple[Array, ...]:
        counts, names = inputs["rows"], self.single.input_names
        if not len(counts):
            # A blank expert shows the other sizes.
            blank = {n: np.zeros((1, *a.shape[1:]), a.dtype) for n, a in inputs.items()}
            return tuple(argument[:0] for argument in self.arguments(blank))
        each = [
            self.single.arguments(
                self.one(inputs, expert)
                if self.contiguous
                else {name: inputs[name][expert, ...] for name in names}
            )
            for expert in range(len(counts))
        ]

        def joined(port: Port, parts: Sequence[Any]) -> Array:
            if self._is_flat(port):
                return np.concatenate(parts, axis=None)
            return np.concatenate(parts) if self._is_ragged(port) else np.stack(parts)

        last = np.cumsum(counts, dtype=np.int32) if self.contiguous else counts
        return *map(joined, self.single.inputs, zip(*each, strict=True)), last

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        *given, last = map(np.asarray, arguments)
        a, counts = given[0], self.inputs[-1].read(last, {"experts": (last.size,)})
        if self.contiguous:
            counts = np.diff(counts, prepend=np.int32(0))
            if a.ndim != 2 or (counts < 0).any() or counts.sum() != len(a):
                raise WrongSignature(
                    f"{self.input_names[0]} has shape {list(a.shape)} and offsets is "
                    f"{last.ravel().tolist()[:8]}, but it must be a matrix, and the offsets "
                    "integers that rise to its number of rows"
                )
        parts = [
            self._parts(*each, a, counts) for each in zip(self.single.inputs, given, strict=True)
        ]
        most = int(counts.max(initial=0)) if self.contiguous else a.shape[1]
        require_counts("rows", counts, most)
        if not len(counts):
            return self._without_experts(given) | {"rows": counts}
        each = [self.single.inputs_from(own) for own in zip(*parts, strict=True)]
        sizes = self.single.sizes(self.single.shape_of(each[0])) | {self.split: (most,)}
        inputs = {}
        for port in self.single.inputs:
            inputs[port.name] = np.zeros((len(each), *port.shape(sizes)), each[0][port.name].dtype)
            for expert, one in enumerate(each):
                own = tuple(slice(n) for n in one[port.name].shape)
                inputs[port.name][expert, ...][own] = one[port.name]
        return inputs | {"rows": counts}

    def _parts(self, port: Port, argument: Array, a: Array, counts: Array) -> list[Array]:
        """Each expert's part of somebody else's argument."""
        if self._is_ragged(port):
            lengths = counts.tolist()
            if port.layout and self._is_flat(port):
                _, blocks = port.shape(self.single.inputs[0].sizes_in(a))
                lengths = [math.prod(port.layout.buffer_shape((n, blocks))) for n in lengths]
                argument = argument.reshape(-1)
            return np.split(np.atleast_1d(argument), np.cumsum(lengths[:-1], dtype=int))
        if self._is_flat(port) and argument.size % max(len(counts), 1) == 0:
            return list(argument.reshape(len(counts), -1 if len(counts) else 0))
        least_rank = 3 if port is self.single.inputs[0] else 1
        if argument.ndim < least_rank or len(argument) != len(counts):
            raise WrongSignature(
                f"{port.name} has shape {list(argument.shape)}, without a first axis of "
                f"{len(counts)} experts"
            )
        return [argument[expert, ...] for expert in range(len(counts))]

    def _without_experts(self, given: Sequence[Array]) -> Inputs:
        blank = [
            argument if self._is_ragged(port) else np.zeros(argument.shape[1:], argument.dtype)
            for port, argument in zip(self.single.inputs, given, strict=True)
        ]
        sizes = self.single.sizes_in(blank)
        return {
            port.name: np.zeros((0, *port.shape(sizes)), "f4" if port.format else argument.dtype)
            for port, argument in zip(self.single.inputs, given, strict=True)
        }

    def allowed(
        self, of_one: Stages, inputs: Inputs, observed: Observed, padding: str
    ) -> Iterator[Allowed]:
        counts, sizes = inputs["rows"], self.sizes(self.shape_of(inputs))
        counted, stored = own_rows(counts, *sizes[self.split]), self.storage(inputs)
        with_rows = {port.name for port in self.single.outputs if self.split in port.dims}

        def padded(name: str, codes: Array) -> Array:
            """With zeros in the rows that do not count, whatever the kernel left there."""
            if name not in with_rows:
                return codes
            own = codes if self.contiguous else codes[counted]
            whole = np.zeros((*counted.shape, *own.shape[1:]), own.dtype)
            whole[counted] = own
            return whole

        actual = {name: padded(name, codes) for name, codes in observed.items()}
        parts: dict[str, list[tuple[Any, Allowed]]] = {n: [] for n in actual or self.output_names}
        for expert in range(len(counts)):
            own = Observed({n: codes[self.place(n, inputs, expert)] for n, codes in actual.items()})
            for part in of_one(self.one(inputs, expert), own):
                parts[part.output].append((self.place(part.output, inputs, expert), part))
        for name, each in parts.items():
            format, shape = stored[name].format, (len(counts), *self.single.port(name).shape(sizes))
            zeros = Allowed(name, format, np.zeros(shape, format.code_dtype))
            whole = zeros.with_parts(*each)
            if name not in with_rows:
                yield whole
            elif self.contiguous and not observed:
                yield whole.map(lambda array: array[counted])
            else:
                rows = np.expand_dims(counted, tuple(range(2, len(shape))))
                yield replace(whole, judged=rows, arrange=partial(padded, name))
                if padding == "zero" and not self.contiguous:
                    yield from _allowed_padding(zeros, rows)


def _allowed_padding(zeros: Allowed, counted: Array) -> Iterator[Allowed]:
    """For the rows past an expert's own: of experts that have some, and then of empty ones."""
    is_empty = ~counted.any(axis=1, keepdims=True)
    for label, where in (("padding", ~counted & ~is_empty), ("empty experts", ~counted & is_empty)):
        if where.any() and zeros.expected.size:
            padding = replace(zeros, label=f"{label} of {zeros.output}", judged=where)
            yield padding.also(True, any_zero, opens=False)
