"""What every contract provides."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np

from bitparity.conformance.core.comparison import Comparison, exact
from bitparity.conformance.core.options import VALUE_DTYPES
from bitparity.conformance.core.plan import Case, Inputs, Plan, ordinary_values
from bitparity.conformance.core.storage import Port, Storage, WrongSignature
from bitparity.conformance.inputs.pools import Pools
from bitparity.conformance.inputs.shapes import awkward_shapes, batch_shapes, production_shapes
from bitparity.conformance.inputs.shrinking import Cut, cuts_of_first
from bitparity.conformance.judging.distinct import compare_distinct
from bitparity.reference.base.arrays import Array, DType, Shape
from bitparity.reports.model.record import Line

Given = TypeVar("Given")
Outputs = Mapping[str, Array]
Answered = tuple[Case, Outputs]
Section = tuple[str, list[str]]

# The checks whose few crafted inputs tell one arithmetic from another.
EDGE_CHECKS = ("boundaries", "tiny", "nonfinite")
VALUE_CHECKS = (*EDGE_CHECKS, "exhaustive")


@dataclass(frozen=True, kw_only=True)
class Reach:
    """How much of the input one output depends on, which decides how large inputs are made.

    `band` is the number of neighbouring rows that belong together, such as those of a 2-D block.
    With `whole_rows` an output depends on its entire row, and with `all_rows` on every other row.
    With `in_order` it matters where a row stands, so a repeated row is judged each time.
    """

    band: int = 1
    whole_rows: bool = False
    all_rows: bool = False
    in_order: bool = False


@dataclass(frozen=True, kw_only=True)
class Contract(ABC):
    """An operation with its options chosen: a signature, inputs, a reference and its acceptance.

    Inputs are held in logical form, unpacked and row-major, and the first has the shape of the
    whole problem. That lets one shrinker cut down the inputs of every contract.
    """

    name: str
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    defaults: Mapping[str, Any] = field(default_factory=dict, compare=False)
    experts: bool = False

    # Whether the first input holds values, so that a kernel is tried on each dtype it declares.
    takes_values: ClassVar[bool] = True
    # Whether each element is handled alone, so that any rank will do.
    elementwise: ClassVar[bool] = False
    # How many of the first inputs hold the data, which shrinking sets to zero.
    operands: ClassVar[int] = 1

    @property
    def id(self) -> str:
        """The name and the options, in characters that `pytest -k` accepts."""
        options = sorted(self.options.items())
        return self.name.replace("@", "_") + "".join(
            f"+{name}" if value is True else f"+{name}-{id_text(value)}" for name, value in options
        )

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Those that a kernel may declare."""
        return VALUE_DTYPES

    @property
    def value_checks(self) -> tuple[str, ...]:
        """Those of `VALUE_CHECKS` for which it has fixed inputs."""
        return VALUE_CHECKS

    @property
    def grain(self) -> tuple[int, int]:
        """The rows and columns of the first input are multiples of these."""
        return 1, 1

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes of a problem, after any experts, and what each is a multiple of."""
        return dict(zip(("rows", "cols"), self.grain, strict=True))

    @property
    def rows_are_independent(self) -> bool:
        """Whether a row's outputs are the same whatever other rows there are."""
        return True

    @property
    def reach(self) -> Reach:
        if self.rows_are_independent:
            return Reach(band=self.grain[0])
        return Reach(band=self.grain[0], whole_rows=True, all_rows=True, in_order=True)

    @property
    def stacks(self) -> bool:
        """Whether repeating every argument along its first axis repeats every output likewise."""
        return True

    @property
    def stacked_along(self) -> Mapping[str, int | None]:
        """Ports that repeat along another axis, or along none: such an output goes unchecked."""
        return {}

    @property
    def rows_are_tokens(self) -> bool:
        """Whether [batch, seq] may stand for the rows of its arguments and outputs."""
        return False

    @property
    def may_refuse(self) -> bool:
        """Whether `refuses` holds for some inputs, so that a kernel must look at its results."""
        return False

    @property
    @abstractmethod
    def input_ports(self) -> tuple[Port, ...]: ...

    @property
    @abstractmethod
    def output_ports(self) -> tuple[Port, ...]: ...

    def by_name(self, arguments: Iterable[Given]) -> dict[str, Given]:
        return dict(zip((port.name for port in self.input_ports), arguments, strict=True))

    def signature(self) -> str:
        def listed(ports: tuple[Port, ...]) -> str:
            return ", ".join(port.name for port in ports)

        returned = listed(self.output_ports)
        many = len(self.output_ports) > 1
        return f"({listed(self.input_ports)}) -> {f'({returned})' if many else returned}"

    def describe_ports(self) -> list[str]:
        ports = {port.name: port for port in (*self.input_ports, *self.output_ports)}
        width = max(map(len, ports))
        return [f"{name:<{width}}  {port.description}" for name, port in ports.items()]

    @abstractmethod
    def explain(self) -> list[Section]:
        """The arithmetic, the edge rules, the source and the evidence."""

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        """The range over which random inputs spread."""
        return 2.0**-8, 2.0**8

    @abstractmethod
    def from_values(self, x: Array) -> Inputs:
        """Valid inputs made from any float array of a valid shape."""

    def fitted(self, device: str, declared: Mapping[str, Any]) -> "Contract":
        """The contract for a kernel that runs on `device` and declares this about itself."""
        return self

    def probes(self, plan: Plan) -> Iterator[Case]:
        """If a kernel may follow it in one of several ways: the calls that tell which."""
        return iter(())

    def settled(self, calls: Sequence[Answered]) -> "Contract":
        """The contract for a kernel that gave these answers, held to the way that they show."""
        return self

    def shape_of(self, inputs: Inputs) -> Shape:
        """Any experts, then `sizes`."""
        return next(iter(inputs.values())).shape

    def elements_in(self, shape: Shape) -> int:
        """Of the largest matrix, or stack of them, in a problem of this shape."""
        return math.prod(shape)

    def with_exact_sums(self, inputs: Inputs) -> Inputs | None:
        """Inputs of the same shapes on which every output is judged, if some may not be."""
        return None

    def ordinary(self, shape: Shape, dtype: DType) -> Inputs:
        """`shape` is a problem's, or its first input's."""
        return self.from_values(ordinary_values(shape, dtype))

    def smallest_inputs(self, dtype: DType) -> Inputs:
        """Enough to show the inputs' names and types."""
        return self.ordinary((*[1] * self.experts, *self.sizes.values()), dtype)

    def awkward_shapes(self, plan: Plan, any_rank: bool) -> list[Shape]:
        return awkward_shapes(plan, any_rank)

    def production_shapes(self, plan: Plan) -> list[Shape]:
        return production_shapes(plan)

    def batch_shapes(self, plan: Plan) -> list[Shape]:
        """The sizes between decoding and the largest, at real widths."""
        return batch_shapes(plan)

    def large_cases(self, plan: Plan) -> Callable[[Shape], Iterator[Case]]:
        """From a shape of any size to calls in it: on ordinary values, and then on hard ones."""
        checks = [c for c in EDGE_CHECKS if c in self.value_checks]
        return Pools(self, plan, [c for c in checks if plan.nonfinite or c != "nonfinite"]).cases

    def cuts(self, inputs: Inputs, grain: tuple[int, int]) -> list[Cut]:
        """One for each of `shape_of`."""
        return cuts_of_first(inputs, grain)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        """The fixed inputs of one of `value_checks`."""
        return iter(())

    def refuses(self, inputs: Inputs) -> bool:
        """Whether a kernel must raise an error instead of answering."""
        return False

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        """What the kernel is given."""
        return tuple(inputs[port.name] for port in self.input_ports)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        """The inverse of `arguments`, for a call that somebody else made."""
        inputs: Inputs = self.by_name(np.asarray(argument) for argument in arguments)
        name, main = next(iter(inputs.items()))
        if self.takes_values and main.dtype.name not in self.dtypes:
            raise WrongSignature(
                f"{name} has dtype {main.dtype}, not one of {', '.join(self.dtypes)}"
            )
        self.require_rank(name, main.shape)
        return inputs

    def require_rank(self, name: str, shape: Shape) -> None:
        if not self.elementwise and len(shape) != 2 + self.experts:
            hint = "; pass experts=True for three dimensions" if len(shape) == 3 else ""
            raise WrongSignature(f"{name} has shape {list(shape)}{hint}")

    @abstractmethod
    def storage(self, inputs: Inputs) -> dict[str, Storage]: ...

    @abstractmethod
    def expected(self, inputs: Inputs) -> dict[str, Array]:
        """Each output's logical codes."""

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        """The acceptance rule, on logical codes. `actual` may lack some outputs."""
        expected, storage = self.expected(inputs), self.storage(inputs)
        return [exact(name, storage[name].format, expected[name], actual[name]) for name in actual]

    def compare_repeated(
        self, inputs: Inputs, actual: Outputs, repeats: Array | int
    ) -> list[Comparison]:
        """As `compare`, where each row stood `repeats` [rows, 1] times in the kernel's input."""
        return self.compare(inputs, actual)

    def judge(self, inputs: Inputs, returned: Outputs) -> list[Comparison]:
        """Compare what a kernel returned, padding included."""
        storage = self.storage(inputs)
        if not any(storage[name].reads_two_ways(array) for name, array in returned.items()):
            return self._judge_stored(inputs, storage, returned)
        readings = returned, {name: array.copy() for name, array in returned.items()}
        verdicts = (self._judge_stored(inputs, storage, each) for each in readings)
        return min(verdicts, key=lambda verdict: sum(each.mismatches for each in verdict))

    def _judge_stored(
        self, inputs: Inputs, storage: Mapping[str, Storage], returned: Outputs
    ) -> list[Comparison]:
        read = {name: storage[name].read(name, array) for name, array in returned.items()}
        paddings = [padding for _, found in read.values() for padding in found]
        actual = {name: codes for name, (codes, _) in read.items()}
        return compare_distinct(self, inputs, actual) + paddings

    def answer(self, inputs: Inputs) -> dict[str, Array]:
        """What a correct kernel returns."""
        storage = self.storage(inputs)
        return {name: storage[name].write(codes) for name, codes in self.expected(inputs).items()}

    def as_matrix(self, output: str, array: Array) -> Array:
        """An array of an output's shape, turned to lie along the first input's rows and columns."""
        return array

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        """The numbers that lead to one element of an output."""
        return []


def id_text(value: object) -> str:
    if isinstance(value, tuple | list):
        return "x".join(map(id_text, value))
    text = str(value).lower() if isinstance(value, bool) else str(value)
    # Operators keep distinct spellings, so that two formulas never share an id.
    for symbol, word in {
        "*": "_mul_",
        "/": "_div_",
        "+": "_add_",
        "<": "_lt_",
        ">": "_gt_",
    }.items():
        text = text.replace(symbol, word)
    return re.sub(r"[^\w.\[\]-]", "_", text.replace("(", "[").replace(")", "]").replace(" ", ""))
