"""The argument of a gated activation: gates and ups in one row, perhaps for masked experts.

The logical inputs are `gate` and `up`. With experts, `counted` marks each row that counts, so the
mask goes with its row wherever a check cuts or repeats the rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import INT32, Axis, Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.ops.row_counts import own_rows, require_counts, uneven_counts
from bitparity.reference.base.arrays import Array, Shape

GATE_ORDERS = {
    "gate_first": "gate, then up",
    "up_first": "up, then gate",
    "interleaved": "gate in the even columns and up in the odd",
}
COUNTED = "counted"


def joined(inputs: Inputs, order: str) -> Array:
    gate, up = inputs["gate"], inputs["up"]
    if order == "interleaved":
        return np.stack([gate, up], axis=-1).reshape(*gate.shape[:-1], 2 * gate.shape[-1])
    return np.concatenate([gate, up] if order == "gate_first" else [up, gate], axis=-1)


def halves(x: Array, order: str) -> Inputs:
    if order == "interleaved":
        return {"gate": x[..., ::2], "up": x[..., 1::2]}
    first, second = np.split(x, 2, axis=-1)
    return {"gate": first, "up": second} if order == "gate_first" else {"gate": second, "up": first}


def with_counts(inputs: Inputs, counts: Array | None = None) -> Inputs:
    """Each expert has so many rows, or else their numbers are uneven."""
    experts, rows, _ = inputs["gate"].shape
    mask = own_rows(uneven_counts(experts, rows) if counts is None else counts, rows)
    return inputs | {COUNTED: mask[..., None].astype(np.int32)}


def counts_in(inputs: Inputs) -> Array:
    return np.asarray(inputs[COUNTED].sum(axis=(1, 2), dtype=np.int32))


@dataclass(frozen=True, kw_only=True, eq=False)
class GatedSignature(Signature):
    order: str

    @staticmethod
    def of(logical: Signature, order: str, experts: bool) -> "GatedSignature":
        """`logical` is that of one matrix, and starts with `gate` and `up`."""
        x = Port("x", ("rows", Axis("cols", times=2)), note=GATE_ORDERS[order])
        inputs, parts = [x, *logical.inputs[2:]], list(logical.inputs)
        if experts:
            inputs.append(Port("counts", (), INT32, "how many rows each expert has"))
            parts.append(Port(COUNTED, ("rows", None), INT32))
        return GatedSignature(
            dims=logical.dims,
            inputs=tuple(inputs),
            parts=tuple(parts),
            outputs=tuple(replace(port, like=None) for port in logical.outputs),
            rows_are_tokens=logical.rows_are_tokens,
            order=order,
        ).for_experts(experts)

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        counts = {"counts": counts_in(inputs)} if self.experts else {}
        return super().arguments(inputs | {"x": joined(inputs, self.order)} | counts)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        if len(shape := np.shape(arguments[0])) == len(self.dims) and shape[-1] % 2:
            raise WrongSignature(f"x has shape {list(shape)}, whose halves are unequal")
        others = super().inputs_from(arguments)
        inputs = halves(others.pop("x"), self.order)
        if not self.experts:
            return inputs | others
        require_counts("counts", counts := others.pop("counts"), shape[1])
        return with_counts(inputs | others, counts)


class Mask:
    """Puts a copy of a row that counts in the place of each that does not.

    That changes no block's statistics, so the stages need know nothing of the mask.
    """

    def __init__(self, signature: Signature, inputs: Inputs) -> None:
        self._along_rows = {
            port.name: bool(port.axis_along("rows"))
            for port in (*signature.logical, *signature.outputs)
        }
        self._rows = rows = inputs[COUNTED][..., 0] != 0
        self._experts = rows.any(axis=1)

    def filled(self, name: str, array: Array) -> Array:
        if self._rows.all():
            return array
        if not self._rows.any():
            return np.zeros_like(array)
        experts = np.where(self._experts, np.arange(len(array)), self._experts.argmax())
        if not self._along_rows[name]:
            return np.asarray(array[experts])
        counted = self._rows[experts]
        rows = np.where(counted, np.arange(counted.shape[1]), counted.argmax(axis=1)[:, None])
        return np.asarray(array[experts[:, None], rows])

    def all_filled(self, arrays: Inputs) -> Inputs:
        return {name: self.filled(name, array) for name, array in arrays.items()}

    def allowed(
        self,
        stages: Callable[[Inputs, Observed], Iterator[Allowed]],
        inputs: Inputs,
        observed: Observed,
    ) -> Iterator[Allowed]:
        for each in stages(self.all_filled(inputs), Observed(self.all_filled(observed))):
            judged = self._rows if self._along_rows[each.output] else self._experts
            judged = np.expand_dims(judged, tuple(range(judged.ndim, each.expected.ndim)))
            yield replace(each, judged=judged, arrange=partial(self.filled, each.output))
