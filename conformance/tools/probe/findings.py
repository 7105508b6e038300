"""A recording's findings, in words. Nothing here looks at which machine it came from."""

from dataclasses import dataclass, fields
from itertools import product

import numpy as np

from bitparity.conformance.tools.probe.experiments import FUNCTIONS
from bitparity.conformance.tools.probe.readings import Fit, Reading, fit, read, trials_of
from bitparity.conformance.tools.probe.recording import Probed, Recording
from bitparity.reference.base.arrays import Array, bits_of
from bitparity.reference.formats.casts import encode
from bitparity.reference.formats.table import DETERMINISTIC_ROUNDINGS, OVERFLOWS, get_format
from bitparity.reference.gemm.accumulations import Accumulation

_UNSEEN = "in a way that is not seen"
_ROUNDING_BY_MODIFIER = {"rn": "nearest_even", "rz": "toward_zero", "rp": "up"}
_RULE = "rounding {}, overflow {}"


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
    which = f" (k = {places}, ...)" if reading.is_interleaved else ""
    return (
        f"{reading.products} products a step{which}, "
        f"{reading.fraction_bits} fraction bits, terms rounded {reading.term_rounding or _UNSEEN}"
    )


def _result(reading: Reading) -> str:
    flushed = {True: "flushed", False: "kept"}
    order = "c added last, " if reading.adds_c_last else ""
    return (
        f"{order}result of {reading.result_bits or 'unknown'} "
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
