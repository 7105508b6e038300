"""`checkpoint/gptq`: the four tensors of a GPTQ layer to its weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import EVERYTHING, Contract, Section
from bitparity.conformance.core.options import Options, read_by, whole
from bitparity.conformance.core.plan import Inputs, narrow, scrambled
from bitparity.conformance.core.ports import INT32, Axis, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.judging.display import value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.suspects import changing, convention
from bitparity.reference import gptq
from bitparity.reference.base.arrays import FLOAT_DTYPES, Array, Shape
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import get_format
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import gptq_layouts
from bitparity.reports.model.record import Line


class GptqOptions(Options):
    bits: Annotated[int, read_by(lambda name, value: gptq_layouts(value, 1)[0].bits)] = 4
    version: Annotated[int, whole(1, 2)] = 1
    group: Annotated[int, whole(1, 4096)] = 32


@operation("checkpoint", ["gptq"])
@dataclass(frozen=True, kw_only=True)
class GptqCheckpoint(Contract):
    options: GptqOptions

    reach = replace(EVERYTHING, can_repeat_rows=True)

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return gptq_layouts(self.options.bits, self.options.version)

    @cached_property
    def signature(self) -> Signature:
        (codes, zeros), group, half = self.layouts, self.options.group, get_format("fp16")
        groups = Axis("rows", group)
        rows, note = math.lcm(group, codes.shape_multiple[0]), "each row's group, in any order"
        return Signature(
            dims={"rows": rows, "cols": zeros.shape_multiple[1]},
            inputs=(
                Port("qweight", ("rows", "cols"), codes.format, layout=codes, held_as="codes"),
                Port("qzeros", (groups, "cols"), zeros.format, layout=zeros, held_as="zero_points"),
                Port("scales", (groups, "cols"), half),
                Port("g_idx", ("rows", None), INT32, note, indexes=groups),
            ),
            outputs=(Port("weights", ("rows", "cols"), half, "whose rows are K and columns N"),),
        )

    def explain(self) -> list[Section]:
        rule = "weights[k, n] = scales[g, n] * (code[k, n] - zero_point[g, n]), with g = g_idx[k]"
        return [
            ("Arithmetic", [rule, "The subtraction is in integers; the product is rounded once."]),
            ("Layouts", [fact for layout in self.layouts for fact in wording.layout_facts(layout)]),
            ("Source", [self.layouts[0].source]),
            ("Evidence", [Evidence.SOURCE]),
        ]

    def from_values(self, x: Array) -> Inputs:
        per_group = x[:: self.options.group]
        zero_points = np.clip(scrambled(-per_group, self.options.bits), *self.layouts[1].code_range)
        order = np.random.default_rng(len(x)).permutation(len(x))
        return {
            "codes": scrambled(x, self.options.bits).astype(np.uint8),
            "zero_points": zero_points.astype(np.uint8),
            "scales": narrow(per_group / 64, FLOAT_DTYPES["float16"]),
            "g_idx": (order // self.options.group).astype(np.int32)[:, None],
        }

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        tensors, options = self.signature.arguments(inputs), self.options
        weights = gptq.dequantize(*tensors, bits=options.bits, version=options.version)
        yield Allowed.exactly("weights", get_format("fp16"), weights)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        group = inputs["g_idx"][index[0], 0]
        return [
            value_line("code", inputs["codes"][index]),
            value_line("group", group),
            value_line("zero point", inputs["zero_points"][group, index[1]]),
            value_line("scale", inputs["scales"][group, index[1]]),
        ]


@suspects_for.register
def _suspects(contract: GptqCheckpoint) -> Iterator[Suspect]:
    options = contract.options
    in_order = changing("g_idx", lambda g: np.arange(len(g))[:, None] // options.group)
    yield Suspect("g-idx-ignored", "groups", "it ignores g_idx", contract, in_order)
    other, step = (2, -1) if options.version == 1 else (1, 1)
    shifted = changing("zero_points", lambda z: (z.astype(np.int16) + step) % (1 << options.bits))
    # Version 2 can hold every zero point that either reading gives.
    text, changed = f"it reads qzeros as version {other}", contract.with_options(version=2)
    yield replace(convention("version", other, text, changed), prepare=shifted)
