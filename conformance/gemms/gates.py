"""The three gates of a GEMM: exact sums, a bound with a test for bias, and the declared model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import EllipsisType

import numpy as np

from bitparity.conformance.acceptance import Comparison
from bitparity.conformance.gemms.bias import BIASED, lean, usual_loss
from bitparity.conformance.gemms.epilogue import Allowed, Epilogue, as_values
from bitparity.conformance.gemms.problem import Ends, Problem
from bitparity.conformance.gemms.sampling import TILE, patches
from bitparity.conformance.gemms.summation import Summation
from bitparity.reference.arrays import Array, DType
from bitparity.reference.formats import Format
from bitparity.reference.sum_bounds import SumBound

# Each of these takes under a second.
BOUND_PRODUCTS, MODEL_PRODUCTS = 1 << 31, 1 << 26

# The whole of an output, or a patch of it.
Where = EllipsisType | tuple[Array, ...]


@dataclass(frozen=True, eq=False)
class Judge:
    """For one product of `shape`, (M, N, K). `problem_of` takes some of its rows and columns."""

    summation: Summation
    epilogue: Epilogue
    format: Format
    operands: DType
    shape: tuple[int, int, int]
    problem_of: Callable[[Array, Array], Problem]

    def allowed(self, problem: Problem, sums: Ends) -> dict[str, Allowed]:
        return self.epilogue.apply(sums, problem, self.format, self.summation.scale_order)

    def sums(self, problem: Problem, by_model: bool) -> tuple[Ends, SumBound]:
        """The sums that the model gives, or else those that the bound allows."""
        bound = self.summation.bound(problem)
        with np.errstate(all="ignore"):
            if by_model and (bound.error.any() or self.summation.flushes(self.operands)):
                return self.summation.modelled(problem), bound
            is_open = np.isinf(bound.error)
            low = np.where(is_open, -np.inf, bound.exact - bound.error)
            return (low, np.where(is_open, np.inf, bound.exact + bound.error)), bound

    @property
    def has_model(self) -> bool:
        return self.operands != np.int8 and self.summation.fixes_bits(self.operands)

    def expected(self) -> dict[str, Array]:
        problem = self.problem_of(*map(np.arange, self.shape[:2]))
        allowed = self.allowed(problem, self.sums(problem, self.has_model)[0])
        return {name: each.codes()[1] for name, each in allowed.items()}

    def compare(
        self, actual: Mapping[str, Array], formats: Mapping[str, Format]
    ) -> list[Comparison]:
        """A sum over the whole output, such as amax, is judged only where nothing is sampled."""
        sheets = {name: Sheet(name, formats[name], codes) for name, codes in actual.items()}
        notes = [self._gate_note()]
        for rows, columns, by_model in self._patches(notes):
            problem = self.problem_of(rows, columns)
            sums, bound = self.sums(problem, by_model)
            is_whole = (len(rows), len(columns)) == self.shape[:2]
            where: Where = ... if is_whole else np.ix_(rows, columns)
            for name, allowed in self.allowed(problem, sums).items():
                if name in sheets and (is_whole or sheets[name].actual.ndim == 2):
                    sheets[name].record(where, allowed)
            # Partial sums in 16 bits lose too much for a lean to mean anything.
            can_lean = "d" in sheets and not by_model and self.summation.split_k_dtype == "float32"
            if can_lean and self._marks_bias(sheets["d"], where, problem, bound):
                notes.append(BIASED)
        return [sheet.comparison(tuple(dict.fromkeys(notes))) for sheet in sheets.values()]

    def _patches(self, notes: list[str]) -> Iterator[tuple[Array, Array, bool]]:
        """The bound takes over wherever the model is too slow."""
        rows, columns, depth = self.shape
        gates = [("bound", BOUND_PRODUCTS), *[("model", MODEL_PRODUCTS)] * self.has_model]
        if rows * columns * depth <= MODEL_PRODUCTS:
            gates = gates[-1:]
        for gate, products in gates:
            chosen = patches(rows, columns, depth, products)
            if (count := sum(len(r) * len(c) for r, c in chosen)) < rows * columns:
                notes.append(
                    f"At M, N, K = {rows}, {columns}, {depth} the {gate} judged a sample of "
                    f"{count:,} of the {rows * columns:,} outputs, with the first and last row "
                    f"and column of every tile of {TILE}."
                )
            yield from ((*patch, gate == "model") for patch in chosen)

    def _gate_note(self) -> str:
        if self.operands == np.int8:
            return "Sums must be exact."
        text = self.summation.describe(self.operands)
        if self.has_model:
            return f"Sums must equal the declared model's, bit for bit: {text}."
        note = f"Sums must be exact where any order is, and elsewhere within the bound of {text}."
        if self.summation.accumulation is None:
            note += " Declare the accumulation for bit equality."
        return note

    def _marks_bias(self, sheet: "Sheet", where: Where, problem: Problem, bound: SumBound) -> bool:
        """Whether the errors are systematic. If so, those that lean furthest are marked wrong."""
        codes, middle = sheet.actual[where], as_values(sheet.expected[where], self.format)
        outward = np.where(middle < 0, -1, 1)
        with np.errstate(all="ignore"):
            signs = np.sign(np.nan_to_num(as_values(codes, self.format) - middle))
            if sheet.wrong[where].any() or not lean(signs * outward, bound):
                return False
            usual = usual_loss(problem, self.summation.weakest(self.operands), bound)
            allowed = self.allowed(problem, (bound.exact - usual, bound.exact + usual))["d"]
        low, _, high = allowed.codes()
        excess = allowed.excess(codes, (low, high)) * outward
        if not (direction := lean(excess, bound)):
            return False
        others = ~(bound.is_inexact & (excess == direction))
        low, high = np.where(others, -np.inf, allowed.low), np.where(others, np.inf, allowed.high)
        sheet.record(where, replace(allowed, low=low, high=high, may_be_nan=others))
        return True


class Sheet:
    """The verdict on one output, filled in patch by patch. What is never judged passes."""

    def __init__(self, name: str, format: Format, actual: Array) -> None:
        self.name, self.format, self.actual = name, format, actual
        self.low, self.expected, self.high = (actual.copy() for _ in range(3))
        self.wrong, self.judged, self.open = (np.zeros(actual.shape, bool) for _ in range(3))

    def record(self, where: Where, allowed: Allowed) -> None:
        low, expected, high = allowed.codes()
        self.low[where], self.expected[where], self.high[where] = low, expected, high
        self.wrong[where] = allowed.excess(self.actual[where], (low, high)) != 0
        self.open[where] = as_values(low, self.format) < as_values(high, self.format)
        self.judged[where] = True

    def comparison(self, notes: tuple[str, ...]) -> Comparison:
        return Comparison(
            self.name,
            self.format,
            self.expected,
            self.actual,
            self.wrong,
            open=int(np.count_nonzero(self.open)),
            ends=(self.low, self.high),
            counted=int(np.count_nonzero(self.judged)),
            notes=notes,
        )
