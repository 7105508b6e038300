"""`gemm/block_scaled` with `experts="contiguous"`: the experts' rows lie end to end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.core.legacy import Port
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.storage import Storage, WrongSignature
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.gemm import experts
from bitparity.conformance.ops.gemm.arguments import as_logical, unpacked
from bitparity.conformance.ops.gemm.block_scaled import BlockScaledGemm
from bitparity.reference.base.arrays import Array
from bitparity.reference.layouts.record import Layout

_JOINED = ("a", "a_scale", "d")


@dataclass(frozen=True, kw_only=True)
class ContiguousGemm(BlockScaledGemm):
    """Its logical inputs are those of padded experts. A layout pads each expert's scales alone."""

    @property
    def stacks(self) -> bool:
        # Offsets would have to grow from one copy to the next.
        return False

    @property
    def input_ports(self) -> tuple[Port, ...]:
        ends = Port("offsets", "int32 [E]: the row at which each expert ends")
        return (*map(_without_experts, super().input_ports[:-1]), ends)

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return tuple(map(_without_experts, super().output_ports))

    def arguments(self, inputs: Inputs) -> tuple[Array, ...]:
        given = dict(zip(self.axes, super().arguments(inputs), strict=True))

        def stored(name: str, values: Array) -> Array:
            buffer = self.argument(name, values)
            is_flat = name == "a_scale" and self.scale_layout.name != "row_major"
            return buffer.reshape(-1) if is_flat else buffer

        for name in ("a", "a_scale"):
            given[name] = experts.joined(inputs[name], inputs["rows"], partial(stored, name))
        return tuple((given | {"rows": np.cumsum(inputs["rows"], dtype=np.int32)}).values())

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        given = dict(zip(self.axes, map(np.asarray, arguments), strict=True))
        a, ends = given["a"], given["rows"].reshape(-1)
        rows = np.diff(ends, prepend=ends.dtype.type(0))
        if a.ndim != 2 or (rows < 0).any() or rows.sum() != len(a) or ends.dtype.kind != "i":
            raise WrongSignature(
                f"a has shape {list(a.shape)} and offsets is {ends.tolist()[:8]}, but a must be "
                "a matrix, and the offsets integers that rise to its number of rows"
            )
        most, blocks = int(rows.max(initial=0)), self.depth_of(a.shape) // self.a.columns
        scales = _read_each(given["a_scale"], self.scale_layout, rows, blocks)
        scales = experts.spread(as_logical("a_scale", scales, self.a.scale), rows, most)
        padded = {
            "a": experts.spread(a, rows, most),
            "a_scale": self.argument("a_scale", scales),
            "rows": rows,
        }
        return super().inputs_from(list((given | padded).values()))

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        stored = super().storage(inputs)["d"]
        return {"d": replace(stored, shape=(int(inputs["rows"].sum()), stored.shape[-1]))}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return {"d": experts.joined(super().expected(inputs)["d"], inputs["rows"])}

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        padded = experts.spread(actual["d"], inputs["rows"], inputs["a"].shape[1])
        return super().compare(inputs, {"d": padded})[:1]


def _without_experts(port: Port) -> Port:
    if port.name not in _JOINED:
        return port
    return Port(port.name, port.description.replace("[E, ", "[") + ", expert after expert")


def _read_each(buffer: Array, layout: Layout, rows: Array, blocks: int) -> Array:
    """Row-major scales, from those of each expert in the layout."""
    shapes = [(int(count), blocks) for count in rows]
    ends = np.cumsum([math.prod(layout.buffer_shape(shape)) for shape in shapes], dtype=int)
    parts = np.split(buffer.reshape(-1), ends[:-1])
    read = [unpacked("a_scale", p, layout, shape) for p, shape in zip(parts, shapes, strict=False)]
    return np.concatenate(read or [buffer.reshape(0, blocks)])
