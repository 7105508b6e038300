"""One mutant's trial: a witness that it differs, its first failing check, and where that points."""

import linecache
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.checks.table import checks_for
from bitparity.conformance.engine.run import run_check
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.conformance.judging.solving import numbers_of
from bitparity.reference.base.arrays import FLOAT_DTYPES
from bitparity.reports.model.record import Result
from mutation.subjects import STEPS, VARIABLES

# Where a kernel has some freedom, a witness must differ by more than this share of a value.
_CLEARLY = 2.0**-16


@dataclass(frozen=True)
class Trial:
    """`pointer` is a regular expression for the words of a cause that point at the edit."""

    subject: str
    family: str
    kind: str
    edit: str
    pointer: str
    original: Callable[[], Kernel]
    mutant: Callable[[], Kernel]
    is_exact: bool


def pointer_to(file: str, lines: tuple[int, ...], variable: str, by_line: bool) -> str:
    own = [rf"^{variable}[-:]|\+{variable}[-:]|\b{variable} (is|at)\b"] if variable else []
    if by_line:
        return "|".join([*own, *(rf"subjects\.py:{line} " for line in lines)])
    steps = (linecache.getline(file, line).partition("# ")[2].strip() for line in lines)
    return "|".join([*own, *(pointer_to_step(step) for step in steps if step)])


def pointer_to_step(step: str) -> str:
    return f"{STEPS[step]}|^in `({VARIABLES.get(step)}) ="


def _witnesses(kernel: Kernel) -> Iterator[tuple[str, Inputs]]:
    """They owe nothing to the checks' own hard cases."""
    examination = Examination(kernel, Settings())
    plan = next(examination.plans())
    inputs = kernel.contract.ordinary(shapes_for(kernel.contract, plan).plain(), plan.dtype)
    yield "Gaussian values", inputs
    floats = [
        n for n, array in inputs.items() if array.dtype in FLOAT_DTYPES.values() and array.ndim > 1
    ]
    for size in (0, 1e-9, 1e-4, 30, 3000) if floats else ():
        scaled = {
            n: (inputs[n].astype(np.float32) * size).astype(inputs[n].dtype) for n in floats[:2]
        }
        yield f"Gaussian values times {size:g}", inputs | scaled


@np.errstate(all="ignore")
def witness(original: Kernel, mutant: Kernel, is_exact: bool) -> str | None:
    """The input on which they differ. None too if the mutant raises, or returns other arrays."""
    callers = [Examination(each, Settings()).caller for each in (original, mutant)]
    for label, inputs in _witnesses(original):
        storage = original.contract.signature.storage(inputs)
        try:
            outputs = [caller.plainly(inputs) for caller in callers]
            codes = [{n: storage[n].read(n, a)[0] for n, a in each.items()} for each in outputs]
        except Exception:
            return None
        for name, right in codes[0].items():
            a, b = (numbers_of(storage[name].format, each) for each in (right, codes[1][name]))
            typical = np.median(np.abs(a))
            slack = 0 if is_exact else _CLEARLY * np.maximum(np.abs(a), typical)
            # Where the original gives inf or NaN, the input is outside what is checked.
            if (np.isfinite(a) & ~(np.abs(a - b) <= slack)).any():
                return label
    return None


def first_failure(kernel: Kernel) -> Result | None:
    results = (run_check(kernel, name, Settings()).result for name in checks_for(kernel.contract))
    return next((result for result in results if result.failed), None)


def score(result: Result | None, pointer: str) -> str:
    """A mechanism is at the step or elsewhere. A pattern that points nowhere only describes."""
    cause = result and result.failure and result.failure.cause
    if not result or not cause or cause.kind == "unexplained":
        return "unexplained" if result else "missed"
    parts = set(cause.id.split("+"))
    if parts <= _PATTERNS:
        # The classes of values and the places mention outputs only in passing.
        told = (
            f"{cause.id} {cause.text}" if parts & _POINTING else cause.text.partition("; there ")[2]
        )
        return "at the step" if re.search(pointer, told) else "described"
    if _points(pointer, cause.id, cause.text):
        return "at the step"
    return (
        "among its rivals"
        if any(_points(pointer, "", t) for t in cause.alternatives)
        else "elsewhere"
    )


def _points(pointer: str, cause: str, text: str) -> bool:
    """Of a quoted line of the contract, only the variable that it makes counts."""
    quoted = re.findall(r"in `\w+ =", text)
    by_variable = "|".join(re.findall(r"\^in `\(.*?\) =", pointer)) or "^$"
    return (
        any(re.search(by_variable, each) for each in quoted)
        if quoted
        else bool(re.search(pointer, f"{cause} {text}"))
    )


# These say what one output's wrong values are, and so point at the step that makes it.
_RELATIONS = {
    "clamped",
    "floored",
    "flushed",
    "constant",
    "sign-lost",
    "negated",
    "offset",
    "inverted",
    "coarse",
    "gain",
}
_POINTING = {
    *_RELATIONS,
    "scale-offset",
    "partial-amax",
    "unknown-layout",
    "shifted",
    "k-range",
    "repeated-rows",
    "repeated-columns",
}
_PATTERNS = {
    *_POINTING,
    *("zero-sign", "nan-lost", "nan-made", "partial-tile", "one-lane", "one-patch"),
    *(
        f"{part}-{axis}s"
        for part in ("first", "last", "later", "periodic")
        for axis in ("row", "column", "element")
    ),
    *("nan", "infinity", "overflow", "negative-zero", "subnormal-input", "subnormal-result"),
    *("top-binade", "lost-carry", "ties", "near-ties", "zero-block", "nan-block", "infinite-block"),
    *("lowest-scale", "highest-scale", "scale-near-ties", "subnormal-value", "overflowing-value"),
    *(
        "unwritten-output",
        "out-of-bounds-write",
        "out-of-bounds-read",
        "stray-read",
        "nondeterministic",
    ),
}
