"""What a recording shows of each instruction. Nothing here asks which machine made it."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from bitparity.conformance.tools.probe.experiments import FUNCTIONS
from bitparity.conformance.tools.probe.recording import Probed, Recording
from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.casts import encode
from bitparity.reference.formats.table import DETERMINISTIC_ROUNDINGS, OVERFLOWS, get_format
from bitparity.reference.gemm.accumulations import ACCUMULATIONS, Accumulation, operand_kind
from bitparity.reference.gemm.chains import TO_WHOLE
from bitparity.reference.gemm.products import Order
from bitparity.reference.gemm.products import product as model_product

_FLOAT32_FRACTION_BITS = 23
# Tried for a chip that no known model fits. Only products below float32's normals show it.
_FLOORS = range(-126, -140, -1)
_UNSEEN = "in a way that is not seen"
_ROUNDING_BY_MODIFIER = {"rn": "nearest_even", "rz": "toward_zero", "rp": "up"}
_RULE = "rounding {}, overflow {}"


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
    known: dict[str, Any] = {n: getattr(reading, n) for n in (*names, "flushes_subnormals")}
    seen = None if reading.adds_c_last else reading.result_rounding
    for floor, rounding in product((Accumulation.floor, *_FLOORS), [seen] if seen else TO_WHOLE):
        try:
            yield Accumulation(
                **known, widened=reading.is_interleaved, floor=floor, result_rounding=rounding
            )
        except InputError:
            return


@dataclass(frozen=True)
class Finding:
    """It `is_known` if a named model, its own name, or what acceptance allows describes it."""

    instruction: str
    lines: list[str]
    is_known: bool


def findings_of(recording: Recording) -> list[Finding]:
    finders = {"matrix": _matrix, "conversion": _conversion, "approximation": _approximation}
    with np.errstate(all="ignore"):
        return [
            finders[each.kind](each, recording.vectors[each.name])
            for each in recording.header.instructions
        ]


def _matrix(probed: Probed, vectors: dict[str, Array]) -> Finding:
    trials = trials_of(vectors, probed.subject)
    reading = read(trials)
    found = fit(trials, reading, probed.subject)
    lines = [_step_sentence(reading), _result_sentence(reading)]
    lines += _fit_sentences(found, probed.name)
    return Finding(probed.name, lines, bool(found.names))


def _step_sentence(reading: Reading) -> str:
    if reading.first_step is None:
        return "no small product is lost: the sum is exact, or takes one or two products at a time"
    places = ", ".join(map(str, reading.first_step[:6]))
    which = f" (k = {places}, ...)" if reading.is_interleaved else ""
    return (
        f"{reading.products} products a step{which}, "
        f"{reading.fraction_bits} fraction bits, terms rounded {reading.term_rounding or _UNSEEN}"
    )


def _result_sentence(reading: Reading) -> str:
    flushed = {True: "flushed", False: "kept"}
    order = "c added last, " if reading.adds_c_last else ""
    return (
        f"{order}result of {reading.result_bits or 'unknown'} "
        f"bits rounded {reading.result_rounding or _UNSEEN}, subnormal operands "
        f"{flushed[reading.flushes_subnormals]}, subnormal c {flushed[reading.flushes_subnormal_c]}"
    )


def _fit_sentences(found: Fit, instruction: str) -> list[str]:
    if found.nearest is None:
        family = instruction.split()[0].replace(".", "_")
        names = [name for name in found.names if name.endswith(family)] or found.names
        return [f"all {found.trials:,} answers fit {', '.join(names)}"]
    name, count = found.nearest
    lines = [f"NO KNOWN MODEL FITS; the nearest, {name}, gives {count:,} of {found.trials:,}"]
    if found.custom:
        changed = (
            f"{field.name}={value!r}"
            for field in fields(Accumulation)
            if (value := getattr(found.custom, field.name)) != field.default
        )
        lines.append(f"this gives them all: Accumulation({', '.join(changed)})")
    return lines


def _conversion(probed: Probed, vectors: dict[str, Array]) -> Finding:
    """Names the rules under which `encode` gives every answer."""
    format, x, codes = get_format(probed.subject), vectors["x"].view("f4"), vectors["y"]
    is_nan, overflows = np.isnan(x), OVERFLOWS if format.nan_code is not None else ("saturate",)
    rules = [
        _RULE.format(rounding, overflow)
        for rounding, overflow in product(DETERMINISTIC_ROUNDINGS, overflows)
        if np.array_equal(
            encode(x[~is_nan], format, rounding=rounding, overflow=overflow), codes[~is_nan]
        )
    ]
    modifiers = probed.name.split(".")
    overflow = "saturate" if "satfinite" in modifiers else "nonfinite"
    documented = _RULE.format(_ROUNDING_BY_MODIFIER[modifiers[1]], overflow)
    nan = f"NaN gives {', '.join(hex(int(code)) for code in np.unique(codes[is_nan]))}"
    if documented in rules:
        return Finding(probed.name, [f"{documented}; {nan}"], True)
    seen = " or ".join(rules) or "no known rounding fits"
    return Finding(probed.name, [f"{seen}; {nan}", f"NOT AS ITS NAME SAYS: {documented}"], False)


def _approximation(probed: Probed, vectors: dict[str, Array]) -> Finding:
    """Sets its largest error beside what acceptance assumes of this instruction."""
    function, x, y = FUNCTIONS[probed.subject], vectors["x"].view("f4"), vectors["y"].view("f4")
    exact = function.exact(x.astype(np.float64))
    size = np.maximum(np.abs(exact), function.least_size)
    error = np.nan_to_num(np.abs(y - exact), nan=np.inf, posinf=np.inf)
    ulps, relative = (error / np.ldexp(1.0, np.frexp(size)[1] - 24)).max(), (error / size).max()
    line = (
        f"within {ulps:.2f} ulp (2^{np.log2(relative):.1f}) on {len(x):,} inputs, "
        f"{np.mean(bits_of(y) == bits_of(exact.astype(np.float32))):.1%} correctly rounded"
    )
    if ulps <= function.allowed_ulps and relative <= function.allowed_error:
        return Finding(probed.name, [line], True)
    return Finding(probed.name, [line, "MORE THAN ACCEPTANCE ALLOWS FOR IT"], False)
