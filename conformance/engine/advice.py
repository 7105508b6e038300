"""Trying a declaration before it is advised."""

from collections.abc import Callable
from dataclasses import replace

from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.declaring import amended
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reports.model.record import Cause, Result

Run = Callable[[Kernel], Examination]


def try_advice(result: Result, examination: Examination, run: Run | None = None) -> None:
    """Runs the check again as declared. The advice then stands, says what would remain, or goes."""
    if (failure := result.failure) and failure.cause and failure.cause.declare:
        failure.cause = _tried(failure.cause, examination, run)


def _tried(cause: Cause, examination: Examination, run: Run | None) -> Cause:
    kernel = examination.kernel
    if run is None or not isinstance(kernel, Kernel):
        # The suspects have judged the only call that there is.
        rest = cause.examined - cause.explained
        return cause.model_copy(
            update={"remaining": f"{counted(rest, 'mismatch', 'mismatches')}" if rest else ""}
        )
    withdrawn = cause.model_copy(update={"declare": {}, "kind": "fault"})
    try:
        declaring = amended(kernel, cause.declare)
    except InputError:
        return withdrawn
    trial = run(replace(declaring, float_mode=kernel.float_mode))
    for incident in trial.incidents:
        if incident.status == "crash":
            raise incident
    before, after = (sum(c.mismatches for c in e.counts.values()) for e in (examination, trial))
    known = {(each.cause, each.detail) for each in examination.incidents}
    if after >= max(before, 1) or {(i.cause, i.detail) for i in trial.incidents} - known:
        return withdrawn
    counts = (f"{c.mismatches:,} in {c.name}" for c in trial.counts.values() if c.mismatches)
    left = [f"mismatches: {', '.join(counts)}"] * (after > 0) + ["its other faults"] * bool(
        trial.incidents
    )
    return cause.model_copy(update={"remaining": "; and ".join(left)})
