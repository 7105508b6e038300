"""What a matrix instruction does, read from its answers, and which models give those answers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import get_format
from bitparity.reference.gemm.accumulations import ACCUMULATIONS, Accumulation, operand_kind
from bitparity.reference.gemm.chains import TO_WHOLE
from bitparity.reference.gemm.products import Order
from bitparity.reference.gemm.products import product as model_product

_FLOAT32_FRACTION_BITS = 23
# Tried for a chip that no known model fits. Only products below float32's normals show it.
_FLOORS = range(-126, -140, -1)


@dataclass(frozen=True)
class Trials:
    a: Array
    b: Array
    c: Array
    d: Array

    def __post_init__(self) -> None:
        (rows, depth), columns = self.a.shape, len(self.b)
        shapes = [self.b.shape, self.c.shape, self.d.shape]
        wanted = [(columns, depth), (rows, columns), (rows, columns)]
        if shapes != wanted or self.d.size * depth > 1 << 20:
            raise ValueError("an experiment's arrays do not fit together, or are too large")

    @cached_property
    def products(self) -> Array:
        return np.asarray(self.a.astype(np.float64)[:, None] * self.b.astype(np.float64))

    def matches(self, model: Accumulation) -> int:
        predicted = model_product(self.a, self.b, model, Order(), self.c)
        both_nan = np.isnan(predicted) & np.isnan(self.d)
        return int(np.count_nonzero((bits_of(predicted) == bits_of(self.d)) | both_nan))


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Fields are those of `Accumulation`. None is what the answers do not show."""

    # The values of k that share a step with 0 and 1.
    first_step: tuple[int, ...] | None
    fraction_bits: int | None
    term_rounding: str | None
    result_bits: int | None
    result_rounding: str | None
    adds_c_last: bool
    flushes_subnormals: bool
    flushes_subnormal_c: bool

    @property
    def products(self) -> int | None:
        return (self.first_step and len(self.first_step)) or None

    @property
    def is_interleaved(self) -> bool:
        return self.first_step is not None and self.first_step[-1] >= len(self.first_step)


@dataclass(frozen=True)
class Fit:
    """`names` give every answer. If none does, `nearest` is the best, with its count of answers,
    and `custom` is a model made from the reading, if that gives them all."""

    trials: int
    names: tuple[str, ...]
    nearest: tuple[str, int] | None = None
    custom: Accumulation | None = None


def trials_of(vectors: dict[str, Array], format: str) -> dict[str, Trials]:
    dtypes = (np.dtype(get_format(format).dtype),) * 2 + (np.dtype(np.float32),) * 2
    return {
        name: Trials(*(vectors[f"{name}.{x}"].view(t) for x, t in zip("abcd", dtypes, strict=True)))
        for name in sorted({key.rpartition(".")[0] for key in vectors})
    }


def read(trials: dict[str, Trials]) -> Reading:
    first_step, fraction_bits = _alignment(trials["alignment"])
    lone, subnormals = trials["accumulator"], trials["subnormals"]
    adds_c_last = bool((lone.d == lone.c).all())
    bits_of_c = None if adds_c_last else fraction_bits
    result_bits, result_rounding = _result(trials["result_rounding"], bits_of_c)
    return Reading(
        first_step=first_step,
        fraction_bits=fraction_bits,
        term_rounding=_term_rounding(trials["term_rounding"], first_step, fraction_bits),
        result_bits=result_bits,
        result_rounding=result_rounding,
        adds_c_last=adds_c_last,
        flushes_subnormals=bool(subnormals.d[0, 0] == 0),
        flushes_subnormal_c=bool(subnormals.d[1, 0] == 0),
    )


def _small_products(trials: Trials) -> tuple[Array, Array, Array]:
    """Beside the cancelling pair: each small product, its k, and the size of the pair."""
    rest = trials.products[..., 2:]
    return rest.sum(axis=-1), 2 + np.abs(rest).argmax(axis=-1), trials.products[..., 0]


def _alignment(trials: Trials) -> tuple[tuple[int, ...] | None, int | None]:
    """A small product is lost only in the pair's own step, and only below the bits kept."""
    small, k, large = _small_products(trials)
    lost = trials.d != small
    if not lost.any():
        return None, None
    return (0, 1, *map(int, np.unique(k[lost]))), int(np.log2(large / small)[lost].min()) - 1


def _term_rounding(
    trials: Trials, first_step: tuple[int, ...] | None, fraction_bits: int | None
) -> str | None:
    if first_step is None or fraction_bits is None:
        return None
    small, k, large = _small_products(trials)
    inside = np.isin(k, first_step)
    return _only(_roundings(small[inside], large[inside] / 2.0**fraction_bits, trials.d[inside]))


def _result(trials: Trials, bits_of_c: int | None) -> tuple[int | None, str | None]:
    exact = trials.products.sum(axis=-1) + trials.c
    leading = np.ldexp(1.0, np.frexp(exact)[1] - 1)
    for bits in range(_FLOAT32_FRACTION_BITS, 2, -1):
        # Earlier steps and the alignment must leave c whole.
        whole = np.ldexp(trials.c.astype(np.float64), min(bits, bits_of_c or bits)) % 1 == 0
        if fitting := _roundings(exact[whole], leading[whole] / 2.0**bits, trials.d[whole]):
            return bits, _only(fitting)
    return None, None


def _roundings(exact: Array, unit: Array, answers: Array) -> list[str]:
    return [name for name, cut in TO_WHOLE.items() if (cut(exact / unit) * unit == answers).all()]


def _only(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def fit(trials: dict[str, Trials], reading: Reading, format: str) -> Fit:
    total = sum(each.d.size for each in trials.values())
    kind = operand_kind(format)
    known = {
        name: replace(models[kind], name="", source="", evidence=Accumulation.evidence)
        for name, models in ACCUMULATIONS.items()
        if kind in models and name != "float32" and not models[kind].block_scaled
    }
    counts = {model: sum(t.matches(model) for t in trials.values()) for model in {*known.values()}}
    if names := tuple(name for name, model in known.items() if counts[model] == total):
        return Fit(total, names)
    nearest = max(known, key=lambda name: counts[known[name]])
    fitting = (
        model
        for model in _models_from(reading)
        if all(each.matches(model) == each.d.size for each in trials.values())
    )
    return Fit(total, (), (nearest, counts[known[nearest]]), next(fitting, None))


def _models_from(reading: Reading) -> Iterator[Accumulation]:
    """Where c is added last, the result that was read is that addition's and not the step's."""
    if None in (reading.products, reading.term_rounding, reading.result_bits):
        return
    names = ("products", "fraction_bits", "result_bits", "term_rounding", "adds_c_last")
    fields: dict[str, Any] = {n: getattr(reading, n) for n in (*names, "flushes_subnormals")}
    seen = None if reading.adds_c_last else reading.result_rounding
    for floor, rounding in product((Accumulation.floor, *_FLOORS), [seen] if seen else TO_WHOLE):
        try:
            yield Accumulation(
                **fields, widened=reading.is_interleaved, floor=floor, result_rounding=rounding
            )
        except InputError:
            return
