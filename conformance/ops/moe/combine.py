"""`moe/combine`: each token's sum of its experts' rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed, any_code, any_zero
from bitparity.conformance.core.contract import Reach, Section
from bitparity.conformance.core.options import Flag, choice
from bitparity.conformance.core.plan import Inputs, limits, narrow
from bitparity.conformance.core.ports import FLOAT32, INT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.judging.display import range_line, value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.moe import assignments
from bitparity.conformance.ops.moe.assignments import PAIRS, AssignmentOptions, experts_in
from bitparity.conformance.ops.moe.base import (
    EVIDENCE,
    Generator,
    Maker,
    Moe,
    MoeSignature,
    ShapeTable,
)
from bitparity.reference.base.arrays import Array, DType, Shape
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.table import get_format
from bitparity.reference.moe.combining import combined, maybe_rounded
from bitparity.reports.model.record import Line

# From Gaussian rows and ordinary weights to those of a case.
Change = Callable[[Array, Array, DType], tuple[Array, Array]]


class SumOptions(AssignmentOptions):
    # What the routing weights, the weighted rows and their partial sums may be rounded to.
    sum_dtype: Annotated[str, choice(("float32", "input"))] = "float32"

    def held_in(self, dtype: DType) -> DType:
        return dtype if self.sum_dtype == "input" else np.dtype(np.float32)

    @np.errstate(all="ignore")
    def allowed_sum(self, terms: Interval, dtype: DType, is_free: Array | bool = False) -> Allowed:
        """`out`, from terms [tokens, top_k, hidden]. It may be anything where it `is_free`."""
        sums = combined(terms, self.held_in(dtype))
        may_be_zero = sums.smallest.astype(np.float32).astype(dtype) == 0
        allowed = Allowed.within("out", get_format(dtype), sums)
        allowed = allowed.also(may_be_zero, any_zero, opens=False).also(is_free, any_code)
        # An ordinary value is as large as the output's own terms, or as those of its neighbours.
        squares = (np.nan_to_num(terms.value, posinf=0, neginf=0) ** 2).sum(axis=1)
        of_row = squares.sum(axis=1, keepdims=True) / max(squares.shape[1], 1)
        ordinary = np.sqrt(np.maximum(squares, of_row))
        is_wide = (sums.high - sums.low > 2 * ordinary) & (ordinary > 0) | sums.is_open
        is_vague = may_be_zero & is_wide & np.logical_not(is_free)
        return replace(allowed, unjudged=is_vague if is_vague.any() else None)

    def describe_sum(self) -> str:
        if self.sum_dtype == "float32":
            return "The sum is taken in float32, in any order, and rounded once."
        return "The routing weights and every partial sum may be rounded to the input's type."


class CombineOptions(SumOptions):
    weighted: Flag = True
    permuted: Flag = False
    subnormals: Annotated[str, choice(("kept", "flushed"))] = "kept"


@dataclass(frozen=True, kw_only=True, eq=False)
class Permuted(MoeSignature):
    """The logical inputs are those of `in_order`, in which `places` only rank the rows."""

    in_order: MoeSignature

    def arguments(self, inputs: Inputs) -> tuple[Array, ...]:
        rows, order = inputs["rows"], np.argsort(inputs["places"], axis=None, kind="stable")
        given = inputs | {
            "rows": rows.reshape(len(order), rows.shape[2])[order],
            "places": np.argsort(order).astype(np.int32).reshape(rows.shape[:2]),
        }
        return tuple(given[name] for name in self.input_names)

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        rows, places, *others = map(np.asarray, arguments)
        if rows.ndim != 2 or places.ndim != 2 or places.dtype.kind != "i":
            raise WrongSignature(
                f"rows has shape {list(rows.shape)} and places is {places.dtype} "
                f"{list(places.shape)}, but both must be matrices, the second of integers"
            )
        # A place out of range is reported below, unless its pair is left out.
        source = rows if len(rows) else np.zeros((1, rows.shape[1]), rows.dtype)
        gathered = source.take(places, axis=0, mode="clip")
        inputs = self.in_order.inputs_from([gathered, places, *others])
        counted = np.where(counts(inputs), places, 0)
        if flaw := assignments.outside("places", counted, 0, len(rows), "rows"):
            raise WrongSignature(flaw)
        return inputs


def counts(inputs: Inputs) -> Array:
    """[tokens, top_k]: whether a pair's row is part of its token's sum."""
    if "topk_ids" in inputs:
        return np.asarray(experts_in(inputs) >= 0)
    return np.ones(inputs["rows"].shape[:2], bool)


def _moved_by_flushes(inputs: Inputs) -> Array:
    """For each term: its row, its weight, itself and its partial sum may each be flushed."""
    rows = np.nan_to_num(np.abs(inputs["rows"].astype(np.float64)), posinf=0)
    weights = np.abs(inputs["topk_weights"][..., None]) if "topk_weights" in inputs else 1
    return np.where(counts(inputs)[..., None] & (rows > 0), (weights + rows + 2) * 2.0**-126, 0)


@operation("moe", ["combine"])
@dataclass(frozen=True, kw_only=True)
class Combine(Moe):
    options: CombineOptions

    table = ShapeTable(
        plain=(32, 4, 256),
        awkward=(
            *((1, 1, 1), (3, 2, 7), (2, 3, 33), (17, 5, 72), (129, 2, 8), (5, 6, 257)),
            *((2, 8, 1025), (3, 9, 130), (0, 2, 64)),
        ),
        more_awkward=((33, 7, 264), (257, 3, 48), (1025, 2, 24), (1, 10, 8200), (4, 16, 520)),
        production=(
            *((1, 8, 7168), (1, 2, 4096), (4, 4, 2880), (3, 6, 2048), (7, 8, 4096), (2, 10, 2048)),
            *((2, 9, 7168), (5, 1, 5120), (520, 8, 1024), (65537, 2, 16)),
        ),
        more_production=((16, 22, 1024), (1040, 8, 7168)),
        batches=((12, 8, 2048), (24, 4, 2880), (67, 8, 2048), (200, 6, 1024), (768, 2, 1024)),
    )

    @cached_property
    def signature(self) -> MoeSignature:
        own, rows = self.options, Port("rows", (*PAIRS, "hidden"))
        others = [Port("places", PAIRS, INT32, "where each pair's row is")] if own.permuted else []
        if own.weighted:
            others.append(Port("topk_weights", PAIRS, FLOAT32))
        if own.remote or own.padding_ids:
            others += [own.ids_port(), *own.map_ports()]
        signature = MoeSignature(
            dims={"tokens": 1, "top_k": 1, "hidden": 1},
            inputs=(rows, *others),
            outputs=(Port("out", ("tokens", "hidden"), like="rows"),),
            flaw=lambda inputs: own.flaw_in(inputs, None) if "topk_ids" in inputs else None,
        )
        if not own.permuted:
            return signature
        stored = replace(rows, axes=("pairs", "hidden"), note="a row for each pair, in any order")
        return Permuted(
            dims=signature.dims,
            inputs=(stored, *others),
            outputs=signature.outputs,
            parts=signature.inputs,
            flaw=signature.flaw,
            in_order=signature,
        )

    @property
    def reach(self) -> Reach:
        return replace(super().reach, can_repeat_rows=not self.options.permuted)

    @cached_property
    def makers(self) -> Mapping[str, Mapping[str, Maker]]:
        def made(changes: Mapping[str, Change]) -> dict[str, Maker]:
            return {label: partial(self._inputs, change) for label, change in changes.items()}

        ordinary: dict[str, Change] = {"ordinary values": lambda rows, weights, _: (rows, weights)}
        hard = {"sums that are exact in float32": _exact, "rows that cancel": _cancelling}
        return {
            "values": made(ordinary | hard),
            "sizes": made(ordinary | {"rows that cancel": _cancelling}),
            "boundaries": made(
                hard | {"rows near the largest value": _large, "weights far from one": _far}
            ),
            "tiny": made({"zero rows and weights": _zeros, "subnormal rows": _subnormal}),
            "nonfinite": made({"NaN and inf in some rows": _nonfinite}),
        }

    def _inputs(
        self, change: Change, sizes: Mapping[str, int], dtype: DType, generator: Generator
    ) -> Inputs:
        tokens, top_k, _ = sizes.values()
        rows = generator.standard_normal(tuple(sizes.values()), np.float32)
        rows, weights = change(rows, assignments.routing_weights(tokens, top_k, generator), dtype)
        inputs = {
            "rows": narrow(rows, dtype),
            "places": generator.permutation(tokens * top_k).astype(np.int32).reshape(-1, top_k),
            "topk_weights": weights.astype(np.float32),
            **self.options.assigned(assignments.skewed, tokens, top_k, 4 * top_k, generator),
        }
        # Nothing has written the rows of the pairs that are left out.
        inputs["rows"][~counts(inputs)] = np.nan
        return {port.name: inputs[port.name] for port in self.signature.logical}

    def terms(self, inputs: Inputs) -> Interval:
        """[tokens, top_k, hidden]: what is summed."""
        rows, held = Interval.of(inputs["rows"]), self.options.held_in(inputs["rows"].dtype)
        if self.options.weighted:
            weights = maybe_rounded(Interval.of(inputs["topk_weights"][..., None]), held)
            rows = maybe_rounded(rows * weights, held)
        return rows.where(counts(inputs)[..., None], 0)

    def sums(self, inputs: Inputs) -> Interval:
        return combined(self.terms(inputs), self.options.held_in(inputs["rows"].dtype))

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        terms, dtype = self.terms(inputs), inputs["rows"].dtype
        allowed = self.options.allowed_sum(terms, dtype)
        if self.options.subnormals == "flushed":
            wider = self.options.allowed_sum(terms.widened(_moved_by_flushes(inputs)), dtype)
            allowed = replace(wider, unjudged=allowed.unjudged)
        yield allowed

    def why_unjudged(self, inputs: Inputs) -> str:
        return "a partial sum may overflow, so any result would pass. Use smaller rows, or `check`."

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        token, column = index
        own, lines = self.signature.cropped(inputs, 0, slice(token, token + 1)), []
        for slot in np.flatnonzero(counts(own)[0]):
            note = f"times {own['topk_weights'][0, slot]!s}" if self.options.weighted else ""
            lines.append(value_line(f"row of slot {slot}", own["rows"][0, slot, column], note))
        return [*lines, range_line("sum", self.sums(own), (0, column))]

    def explain(self) -> list[Section]:
        own = self.options
        row = "rows[places[t, j]]" if own.permuted else "rows[t, j]"
        weight = "topk_weights[t, j] * " if own.weighted else ""
        edges = ["A sum of zero may have either sign."]
        if own.subnormals == "flushed":
            edges.append("Any subnormal operand or result may be flushed.")
        if own.remote or own.padding_ids:
            edges.append("The row of a pair without a local expert may hold NaN, and is left out.")
        return wording.explanation(
            [f"out[t] = the sum over j of {weight}{row}", own.describe_sum()],
            edges,
            source="vllm-project/vllm moe_sum and moe_unpermute at 0.36.0",
            evidence=EVIDENCE,
        )


def _exact(rows: Array, weights: Array, dtype: DType) -> tuple[Array, Array]:
    """Only the last rounding is left, and it meets ties."""
    return np.rint(rows * 64) * 2.0 ** (np.arange(rows.shape[2]) % 4), np.exp2(
        np.rint(weights * 4 - 4)
    )


def _cancelling(rows: Array, weights: Array, dtype: DType) -> tuple[Array, Array]:
    """In every fourth column, the first and the last row are large and opposite."""
    if rows.shape[1] > 2:
        rows[:, 0, ::4] *= 16
        rows[:, -1, ::4], weights[:, -1] = -rows[:, 0, ::4], weights[:, 0]
    return rows, weights


def _large(rows: Array, weights: Array, dtype: DType) -> tuple[Array, Array]:
    """Float16's partial sums overflow where the whole does not, and some totals do too."""
    top = min(limits(dtype)[2], 2.0**100)
    return np.tanh(rows.astype(np.float64)) * top, np.sqrt(weights)


def _far(rows: Array, weights: Array, dtype: DType) -> tuple[Array, Array]:
    rows, weights = _exact(rows, weights, dtype)
    return rows, assignments.far_from_one(weights, dtype)


def _zeros(rows: Array, weights: Array, dtype: DType) -> tuple[Array, Array]:
    rows[::4], rows[1::4, 0], weights[2::4], weights[3::4, -1] = 0, -0.0, 0, 0
    return rows, weights


def _subnormal(rows: Array, weights: Array, dtype: DType) -> tuple[Array, Array]:
    return rows.astype(np.float64) * limits(dtype)[1] / 2, weights


def _nonfinite(rows: Array, weights: Array, dtype: DType) -> tuple[Array, Array]:
    rows[1::4, 0, ::5], rows[2::4, -1, ::3], rows[2::4, 0, ::6] = np.nan, np.inf, -np.inf
    return rows, weights
