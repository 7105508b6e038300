"""A recording's findings, in words. Nothing here looks at which machine it came from."""

import math
from dataclasses import dataclass, fields

import numpy as np

from bitparity.conformance.tools.probe.readings import Fit, Reading, fit, read, trials_of
from bitparity.conformance.tools.probe.recording import Probed, Recording
from bitparity.conformance.tools.probe.scalars import read_approximation, read_conversion
from bitparity.reference.base.arrays import Array
from bitparity.reference.gemm.accumulations import Accumulation

_UNSEEN = "in a way that is not seen"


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
    lines = [_step(reading), _result(reading), *_fit(found, probed.name)]
    return Finding(probed.name, lines, bool(found.names))


def _step(reading: Reading) -> str:
    if reading.first_step is None:
        return "no small product is lost: the sum is exact, or takes one or two products at a time"
    places = ", ".join(map(str, reading.first_step[:6]))
    return (
        f"{reading.products} products a step{f' (k = {places}, ...)' * reading.is_interleaved}, "
        f"{reading.fraction_bits} fraction bits, terms rounded {reading.term_rounding or _UNSEEN}"
    )


def _result(reading: Reading) -> str:
    flushed = {True: "flushed", False: "kept"}
    return (
        f"{'c added last, ' * reading.adds_c_last}result of {reading.result_bits or 'unknown'} "
        f"bits rounded {reading.result_rounding or _UNSEEN}, subnormal operands "
        f"{flushed[reading.flushes_subnormals]}, subnormal c {flushed[reading.flushes_subnormal_c]}"
    )


def _fit(found: Fit, instruction: str) -> list[str]:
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
    found = read_conversion(probed.name, probed.subject, vectors["x"].view("f4"), vectors["y"])
    is_known = found.documented in found.rules
    rules = " or ".join(
        f"rounding {rounding}, overflow {overflow}"
        for rounding, overflow in ([found.documented] if is_known else found.rules)
    )
    nan = ", ".join(map(hex, found.nan_codes))
    lines = [f"{rules or 'no known rounding fits'}; NaN gives {nan}"]
    if not is_known:
        lines.append("NOT AS ITS NAME SAYS: rounding {}, overflow {}".format(*found.documented))
    return Finding(probed.name, lines, is_known)


def _approximation(probed: Probed, vectors: dict[str, Array]) -> Finding:
    found = read_approximation(probed.subject, vectors["x"].view("f4"), vectors["y"].view("f4"))
    bits = math.log2(found.most_relative_error) if found.most_relative_error else -math.inf
    line = (
        f"within {found.most_ulps:.2f} ulp (2^{bits:.1f}) on {found.samples:,} inputs, "
        f"{found.share_correctly_rounded:.1%} correctly rounded"
    )
    warning = ["MORE THAN ACCEPTANCE ALLOWS FOR IT"] * (not found.is_allowed)
    return Finding(probed.name, [line, *warning], found.is_allowed)
