"""Contracts that users define by giving a reference function."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import EVERYTHING, VALUE_CHECKS, Contract, Section
from bitparity.conformance.core.options import (
    Options,
)
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.ports import Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.catalogue import REGISTERED, contract_names
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError, whole_number
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.casts import as_codes
from bitparity.reference.formats.table import Format, get_format


@dataclass(frozen=True, kw_only=True, eq=False)
class ShapedByReference(Signature):
    """Only a call of the reference tells the outputs' shapes."""

    reference: Callable[[Inputs], dict[str, Array]]

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        stored = super().storage(inputs)
        return {
            n: replace(stored[n], shape=codes.shape) for n, codes in self.reference(inputs).items()
        }

    def describe_ports(self) -> list[str]:
        return [line.replace(" 0-d", "") for line in super().describe_ports()]


@dataclass(frozen=True, kw_only=True)
class Custom(Contract):
    reference: Callable[[Array], object]
    formats: Mapping[str, Format] = field(compare=False)
    columns: int

    value_checks = VALUE_CHECKS
    reach = EVERYTHING

    @cached_property
    def signature(self) -> Signature:
        return ShapedByReference(
            dims={"rows": 1, "cols": self.columns},
            inputs=(Port("x", ("rows", "cols")),),
            outputs=tuple(
                Port(n, (), f, "shaped as by the reference") for n, f in self.formats.items()
            ),
            reference=self._codes,
        )

    def explain(self) -> list[Section]:
        return [
            ("Arithmetic", [self.reference.__doc__ or "that of its reference function"]),
            ("Formats", [wording.format_facts(format) for format in self.formats.values()]),
            ("Evidence", [Evidence.DECLARED]),
        ]

    def from_values(self, x: Array) -> Inputs:
        return {"x": x}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        # With nothing known of the arithmetic, aim at the format of the first output.
        first = next(iter(self.formats.values()))
        for label, x in elementwise.CASES[check](
            first if first.bits <= 16 else get_format("bf16"), plan
        ):
            yield Case(label, {"x": x})

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        for name, codes in self._codes(inputs).items():
            yield Allowed(name, self.formats[name], codes)

    def _codes(self, inputs: Inputs) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            returned = self.reference(inputs["x"])
        arrays = returned if isinstance(returned, tuple) else (returned,)
        if len(arrays) != len(self.formats):
            raise InputError(
                f"the reference of {self.name} returned {counted(len(arrays), 'array')}, not "
                f"{len(self.formats)}."
            )
        return {
            name: as_codes(f"the reference's {name}", np.asarray(array), format)
            for (name, format), array in zip(self.formats.items(), arrays, strict=True)
        }


def register_contract(
    name: str,
    reference: Callable[[Array], object],
    outputs: Mapping[str, object],
    *,
    multiple_of: int = 1,
) -> None:
    """Define `name`, such as "acme/relu_fp8", as whatever `reference` returns, bit for bit.

    `reference` takes a NumPy matrix whose width is a multiple of `multiple_of`. `outputs` gives
    the format of each array that it returns, by name and in order.
    """
    families = dict.fromkeys(n.partition("/")[0] for n in contract_names() if n not in REGISTERED)
    if not re.fullmatch(r"\w+/[\w.@-]+", str(name), re.ASCII) or name.partition("/")[0] in families:
        raise InputError(
            f"name is {name!r}; write GROUP/OPERATION, with a group other than "
            f"{', '.join(families)}."
        )
    if not outputs or not callable(reference):
        raise InputError("give a reference function, and outputs such as {'codes': 'e4m3fn'}.")
    make = partial(
        Custom,
        reference=reference,
        formats={output: get_format(format) for output, format in outputs.items()},
        columns=whole_number("multiple_of", multiple_of, 1, 1 << 14),
    )
    REGISTERED[name] = lambda name, given: make(name=name, options=Options.read(name, given))
