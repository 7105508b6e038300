"""`pack/<layout>` and `unpack/<layout>`: moving codes into a layout and back."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Contract, Reach, Section
from bitparity.conformance.core.options import Flag, Options, Padding
from bitparity.conformance.core.plan import Case, Inputs, Plan, scrambled, with_element
from bitparity.conformance.core.ports import SHAPE, Port, Sizes
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.layout.drawing import draw_tile
from bitparity.conformance.ops.suspects import misread, other_contract, other_layouts, other_option
from bitparity.reference.base.arrays import Array
from bitparity.reference.formats.table import Format
from bitparity.reference.layouts.record import Layout
from bitparity.reference.layouts.table import LAYOUTS
from bitparity.reference.layouts.table import layout as get_layout

_PADDING = {"zero": "Padding must be zero.", "any": "Padding may hold anything."}


class PackingOptions(Options):
    padding: Padding = "zero"
    experts: Flag = False


class _Bits(Port):
    """A layout moves bits, so somebody else's array may have any dtype of their width."""

    def read(self, argument: Array, sizes: Sizes) -> Array:
        dtype = self.storage(sizes, argument.dtype).dtype
        if not self.layout and argument.itemsize == dtype.itemsize:
            argument = argument.view(dtype)
        return super().read(argument, sizes)


@dataclass(frozen=True, kw_only=True)
class Packing(Contract):
    """Either direction. The logical input is the unpacked `array`."""

    options: PackingOptions

    @property
    def layout(self) -> Layout:
        return get_layout(self.options.subject)

    @property
    def item(self) -> Format:
        return self.layout.format

    @cached_property
    def ports(self) -> tuple[Port, Port]:
        """The array, and the buffer."""
        note = "whose rows are K and columns N" if self.layout.role == "weights" else ""
        array = _Bits("array", ("rows", "cols"), self.item, note, holds_codes=True)
        packed = replace(array, layout=self.layout, padding=self.options.padding)
        return array, replace(packed, name="buffer", held_as="array")

    def _signature(self, inputs: tuple[Port, ...], output: Port) -> Signature:
        dims = dict(zip(("rows", "cols"), self.layout.shape_multiple, strict=True))
        signature = Signature(dims=dims, inputs=inputs, outputs=(output,))
        return signature.for_experts(self.options.experts)

    @property
    def reach(self) -> Reach:
        repeats = self.options.experts or self.layout.rows_lead
        return Reach(band=self.layout.shape_multiple[0], can_repeat_rows=repeats)

    def explain(self) -> list[Section]:
        padding = _PADDING[self.options.padding] if self.layout.pads else "There is no padding."
        return [
            ("Layout", wording.layout_facts(self.layout)),
            ("Edge rules", [padding]),
            ("Steps", [f"{n}. {step.summary}" for n, step in enumerate(self.layout.steps, 1)]),
            ("Notes", list(self.layout.notes)),
            ("Source", [self.layout.source]),
            ("Evidence", [self.layout.evidence]),
            ("One tile", ["\n".join(draw_tile(self.layout))]),
        ]

    def from_values(self, x: Array) -> Inputs:
        least, most = self.layout.code_range
        if self.item.bits > 8:
            # With the top exponent bit clear, every pattern is a finite number.
            codes = scrambled(x, self.item.bits) & ~np.uint64(1 << (self.item.bits - 2))
        else:
            patterns = scrambled(x, self.item.bits).astype(np.int16)
            codes = np.clip(patterns + self.item.code_range[0], least, most)
        return {"array": codes.astype(self.item.code_dtype)}


@operation("pack", LAYOUTS)
class Pack(Packing):
    @cached_property
    def signature(self) -> Signature:
        array, buffer = self.ports
        return self._signature((array,), buffer)

    @property
    def may_refuse(self) -> bool:
        return self.layout.code_range != self.item.code_range

    @property
    def value_checks(self) -> tuple[str, ...]:
        return ("boundaries",) if self.may_refuse else ()

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        if check not in self.value_checks:
            return
        least, most = self.layout.code_range
        held = plan.matrix_of(np.arange(least, most + 1).astype(self.item.code_dtype))
        yield Case("every code that it can store", {"array": held})
        for code in {*self.item.code_range} - {least, most}:
            array = with_element(held, -1, code)
            yield Case(f"code {code}, which it cannot store", {"array": array})

    def refuses(self, inputs: Inputs) -> bool:
        array, (least, most) = inputs["array"], self.layout.code_range
        return self.may_refuse and bool(((array < least) | (array > most)).any())

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        # Where no buffer is right, the fault is the missing refusal.
        if not (observed and self.refuses(inputs)):
            yield Allowed("buffer", self.item, inputs["array"])


@operation("unpack", LAYOUTS)
class Unpack(Packing):
    @cached_property
    def signature(self) -> Signature:
        array, buffer = self.ports
        return self._signature((buffer, SHAPE), array)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        yield Allowed("array", self.item, inputs["array"])


@suspects_for.register
def _pack_suspects(contract: Pack) -> Iterator[Suspect]:
    for layout in other_layouts(contract.layout, contract.item):
        changed = contract.with_options(subject=layout.name)
        yield other_contract(f"pack/{layout.name}", "layout", f"it writes {layout.name}", changed)
    yield other_option(contract, "padding", "any", "the padding is not zero")


@suspects_for.register
def _unpack_suspects(contract: Unpack) -> Iterator[Suspect]:
    def written(inputs: Inputs) -> Storage:
        return Storage(contract.item, inputs["array"].shape, contract.layout)

    for layout in other_layouts(contract.layout, contract.item):
        text = f"it reads {layout.name}"
        suspect = other_contract(f"unpack/{layout.name}", "layout", text, contract)
        yield replace(suspect, prepare=misread("array", written, layout))
