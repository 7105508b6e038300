"""A contract: an operation with its options chosen."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan, ordinary_values
from bitparity.conformance.core.signature import Signature
from bitparity.reference.base.arrays import Array, DType, Shape
from bitparity.reference.base.errors import InputError
from bitparity.reports.model.record import Line

Outputs = Mapping[str, Array]
Answered = tuple[Case, Outputs]
Section = tuple[str, list[str]]

# The checks whose few crafted inputs tell one arithmetic from another.
EDGE_CHECKS = ("boundaries", "tiny", "nonfinite")
VALUE_CHECKS = (*EDGE_CHECKS, "exhaustive")


@dataclass(frozen=True, kw_only=True)
class Reach:
    """How much of the input one output depends on, which decides how large inputs are made."""

    # Which of a problem's dimensions counts its rows.
    dim: int = -2
    # The number of neighbouring rows that belong together, such as those of a 2-D block.
    band: int = 1
    whole_rows: bool = False
    all_rows: bool = False
    # It matters where a row stands, so a repeated row is judged each time.
    in_order: bool = False
    # A row's bits must be the same whatever other rows there are.
    batch_invariant: bool = True
    # Repeating the arguments along the first dimension repeats the outputs likewise.
    can_repeat_rows: bool = True
    # Only a table that indices point into is repeated, which leaves the outputs as they are.
    looks_up: bool = False
    # From so many elements on, it pays to look for rows that come again.
    pooled_from: int = 1 << 18


EVERYTHING = Reach(
    whole_rows=True, all_rows=True, in_order=True, batch_invariant=False, can_repeat_rows=False
)


@dataclass(frozen=True, kw_only=True)
class Contract(ABC):
    """A subclass gives a signature, inputs, the allowed outputs and an explanation.

    It annotates `options` with its own model. `@operation` puts it in the catalogue.
    """

    name: str
    options: Options

    @classmethod
    def of(cls, name: str, options: Any) -> "Contract":
        """A subclass with further fields works them out here."""
        return cls(name=name, options=options)

    @property
    @abstractmethod
    def signature(self) -> Signature: ...

    @abstractmethod
    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        """What each output may be, stage by stage, given the kernel's own earlier outputs."""

    @abstractmethod
    def explain(self) -> list[Section]:
        """The arithmetic, the edge rules, the source and the evidence."""

    def from_values(self, x: Array) -> Inputs:
        """Valid inputs made from any float array in the shape of the first input.

        A contract does without it only if it has its own `ordinary` and its own `Shapes`.
        """
        raise InputError(f"the inputs of {self.name} cannot be made from one matrix.")

    # Inputs. All that follows is optional.

    @property
    def value_checks(self) -> tuple[str, ...]:
        """Those of `VALUE_CHECKS` for which it has `cases`."""
        return ()

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        return iter(())

    def left_out(self, check: str, plan: Plan) -> list[str]:
        """The cases of a check that it cannot make, for the verdict to list."""
        return []

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        """The range over which random inputs spread."""
        return 2.0**-8, 2.0**8

    def ordinary(self, shape: Shape, dtype: DType) -> Inputs:
        """Plain random inputs. `shape` is a problem's, or its first input's."""
        return self.from_values(ordinary_values(shape, dtype))

    def other_inputs(self, inputs: Inputs) -> Inputs:
        """Valid inputs of the same shapes, with other values."""

        def other(array: Array) -> Array:
            is_scalar = array.size == 1 and array.dtype == np.float32
            return np.asarray(array / np.float32(2)) if is_scalar else np.flip(array).copy()

        return {name: other(array) for name, array in inputs.items()}

    @property
    def reach(self) -> Reach:
        return Reach(band=self.signature.shape_multiple[0])

    @property
    def is_separable(self) -> bool:
        """Whether bands of rows, judged alone, get the verdict that they have in the whole call.

        That rules out whatever is found from all the outputs, such as a way or a model.
        """
        return False

    # Refusals.

    @property
    def may_refuse(self) -> bool:
        return False

    def admits(self, inputs: Inputs) -> bool:
        """Whether it says what is right for these inputs, which shrinking has made."""
        return True

    def refuses(self, inputs: Inputs) -> bool:
        """Whether a kernel must raise an error instead of answering."""
        return False

    # What depends on the kernel.

    def specialize(self, device: str, declared: Mapping[str, Any]) -> "Contract":
        """The contract for a kernel that runs on `device` and declares this about itself."""
        return self

    def probes(self, plan: Plan) -> Iterator[Case]:
        """If a kernel may follow it in one of several ways: the calls that tell which."""
        return iter(())

    def settled(self, calls: Sequence[Answered]) -> "Contract":
        """The contract for a kernel that gave these answers, held to the way that they show."""
        return self

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        """For a failure's message: the numbers that lead to one element of an output."""
        return []

    def trace_answer(
        self, inputs: Inputs, returned: Outputs, output: str, index: Shape
    ) -> list[Line]:
        """As `trace`, for a contract whose numbers follow from the kernel's earlier outputs."""
        return self.trace(inputs, output, index)

    def why_unjudged(self, inputs: Inputs) -> str:
        """Why some outputs are `unjudged`, and what to do about it."""
        return (
            "no known accumulation gives them, and the bound would also accept zero in their "
            "place. If they are right, declare how the kernel sums, or use `check`, which adds "
            "inputs whose sums are exact."
        )

    def with_options(self, **changes: Any) -> Self:
        return replace(self, options=self.options.model_copy(update=changes))

    @cached_property
    def id(self) -> str:
        """The name and the options, in characters that `pytest -k` accepts."""
        return self.name.replace("@", "_") + "".join(
            f"+{name}" if value is True else f"+{name}-{id_text(value)}"
            for name, value in sorted(self.options.changed().items())
        )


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
