"""Running one check on one kernel. Every kernel, ours or anybody's, goes through here."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from bitparity.conformance.calling.caller import Misbehaviour
from bitparity.conformance.calling.examination import Ended, Examination, Observation, Raised, Watch
from bitparity.conformance.calling.modes import LARGE, PLAIN, CallMode
from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.core.float_modes import default_float_mode
from bitparity.conformance.core.kernel import Claim
from bitparity.conformance.core.plan import Case, Inputs
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.diagnosis.diagnose import diagnose
from bitparity.conformance.diagnosis.figures.illustrate import illustrate
from bitparity.conformance.engine import pins, saved
from bitparity.conformance.engine.advice import try_advice
from bitparity.conformance.engine.checks.table import PROCEDURES
from bitparity.conformance.engine.settling import settle
from bitparity.conformance.inputs.shrinking import shrink
from bitparity.conformance.judging.display import code_line, input_failure
from bitparity.reference.base.arrays import first_index
from bitparity.reference.base.counting import counted
from bitparity.reports.model.record import Cause, Failure, Result, Status

AFTER_A_CRASH = "whatever would have followed a crash or a hang"

_SHOWN = 3
_WORST_FIRST = ("crash", "fail", "error")
_SHRUNK_CAUSES = (
    *("raises", "missing-refusal"),
    *("out-of-bounds-write", "out-of-bounds-read", "input-modified"),
)


@dataclass(frozen=True)
class Outcome:
    """`saved_input` is the contents of the file that replays a failure."""

    result: Result
    saved_input: bytes | None = None


def blank_result(kernel: Claim, check: str, status: Status, reason: str = "") -> Result:
    return Result(
        id=f"{kernel.id}:{check}",
        contract=kernel.contract.name,
        options=kernel.contract.options.changed(),
        kernel=kernel.name,
        target=kernel.target,
        check=check,
        status=status,
        declarations=dict(kernel.declared),
        reason=reason,
    )


@default_float_mode()
def run_check(
    kernel: Claim,
    check: str,
    settings: Settings,
    watch: Watch | None = None,
    procedure: Callable[[Examination], object] | None = None,
) -> Outcome:
    """`procedure` takes the place of the check's own, as when replaying one input."""
    if kernel.unavailable:
        return Outcome(blank_result(kernel, check, "skip", kernel.unavailable))
    if check in (*settings.skip, *kernel.skip):
        by_whom = "on request" if check in settings.skip else "as the kernel declares"
        return Outcome(blank_result(kernel, check, "skip", f"skipped {by_whom}"))
    started = time.perf_counter()
    examination = Examination(kernel, settings, watch)
    procedure = procedure or PROCEDURES[check]

    def again(declaring: Claim) -> Examination:
        _run(trial := Examination(declaring, settings, watch), procedure)
        return trial

    try:
        outcome = _conclude(examination, check, _run(examination, procedure))
        try_advice(outcome.result, examination, again)
    except Ended as fatal:
        # The kernel took the context down while a failure was being shrunk or explained.
        examination.report(fatal)
        outcome = _conclude(examination, check, None, may_call=False)
    _add_counts(outcome.result, examination)
    outcome.result.seconds = round(time.perf_counter() - started, 4)
    return outcome


def judge_recorded(kernel: Claim, case: Case, outputs: Outputs) -> Result:
    """The result for one call that has been made already, by a kernel that cannot be called."""
    settled = replace(kernel, contract=kernel.contract.settled([(case, outputs)]))
    return judge_settled(settled, case, outputs)


def judge_settled(kernel: Claim, case: Case, outputs: Outputs) -> Result:
    """The same, under a contract that is held to the kernel's way already."""
    examination = Examination(kernel.without_function(), Settings())
    observation = examination.judged(case, PLAIN, outputs)
    if observation.unjudged:
        # No other call can stand in, and as mismatches they get a place and a cause.
        examination.notes.append(_unjudged_sentence(examination, observation))
        comparisons = [
            each if each.unjudged is None else replace(each, wrong=each.wrong | each.unjudged)
            for each in observation.comparisons
        ]
        observation = replace(observation, comparisons=comparisons)
    examination.count(observation, is_for_a_record=False)
    result = _conclude(examination, "values", None).result
    try_advice(result, examination)
    _add_counts(result, examination)
    return result


def _add_counts(result: Result, examination: Examination) -> None:
    kernel = examination.kernel
    result.cases, result.outputs = examination.cases, list(examination.counts.values())
    result.elements = sum(count.elements for count in result.outputs)
    result.mismatches = sum(count.mismatches for count in result.outputs)
    result.notes, result.inputs_digest = examination.notes, examination.inputs_digest
    result.shapes = [list(shape) for shape in examination.shapes]
    result.largest, result.left_out = examination.largest, examination.left_out
    if untested := [
        p.name for p in kernel.contract.signature.outputs if p.name not in kernel.output_names
    ]:
        result.notes.append(f"Not returned, so not tested: {', '.join(untested)}.")


def _run(examination: Examination, procedure: Callable[[Examination], object]) -> str | None:
    """Returns the reason, if the check turns out not to apply."""
    try:
        if examination.can_call:
            examination.caller.check_arity()
            settle(examination)
        procedure(examination)
    except Ended as ended:
        if ended.status == "skip":
            return str(ended)
        examination.report(ended)
    except WrongSignature as error:
        examination.report(Ended("error", examination.kernel.wrong_signature(error)))
    except Misbehaviour as error:
        examination.report(Ended("fail", str(error), cause=error.cause))
    except Raised as error:
        reason = f"It raises on an input that it took before: {error}"
        examination.report(Ended("error", reason, detail=error.kind))
    except MemoryError:
        examination.report(Ended("error", "This machine has too little memory for the check."))
    for each in examination.unjudged_calls()[:1]:
        reason = _unjudged_sentence(examination, each)
        examination.report(Ended("error", reason, each.case, each.mode, "unjudged", reason))
    return None


def _unjudged_sentence(examination: Examination, observation: Observation) -> str:
    why = examination.contract.why_unjudged(observation.case.inputs)
    return f"{counted(observation.unjudged, 'output')} could not be judged: {why}"


def _conclude(
    examination: Examination, check: str, skipped: str | None, may_call: bool = True
) -> Outcome:
    kernel, refusals = examination.kernel, examination.refusals
    incidents = sorted(examination.incidents, key=lambda each: _WORST_FIRST.index(each.status))
    if examination.failing or incidents:
        return _failed(examination, check, incidents, may_call)
    if skipped:
        return Outcome(blank_result(kernel, check, "skip", skipped))
    if refusals:
        return Outcome(blank_result(kernel, check, "unsupported", f"It refuses {_few(refusals)}"))
    if not any(count.elements for count in examination.counts.values()):
        return Outcome(blank_result(kernel, check, "skip", "there was nothing to compare"))
    return Outcome(blank_result(kernel, check, "pass"))


def _few(lines: Sequence[str]) -> str:
    more = len(lines) - _SHOWN
    return "; ".join(lines[:_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _failed(
    examination: Examination, check: str, incidents: Sequence[Ended], may_call: bool
) -> Outcome:
    """One thing is shown in full. The pin names them all, so that none hides behind another."""
    if any(each.status == "crash" for each in incidents):
        may_call = False
        examination.leave_out(AFTER_A_CRASH)
    if examination.failing and may_call:
        outcome, others = _mismatch(examination, check), incidents
    else:
        outcome, others = _incident(examination, check, incidents[0], may_call), incidents[1:]
        # What a stray index reads before it crashes differs from one run to the next.
        if any(each.mode is not LARGE for each in examination.failing):
            outcome.result.pin = pins.of_unexplained(examination)
    result = outcome.result
    result.pin = "+".join(filter(None, [result.pin, *pins.of_incidents(incidents)]))
    also = dict.fromkeys(str(each).partition("\n")[0].removesuffix(".") for each in others)
    if shown := [line for line in also if line not in result.reason]:
        result.reason = f"{result.reason}\nAlso: {_few(shown)}.".strip()
    return outcome


def _incident(examination: Examination, check: str, ended: Ended, may_call: bool) -> Outcome:
    misbehaved = ended.status == "fail"
    result = blank_result(
        examination.kernel, check, ended.status, "" if misbehaved and ended.case else str(ended)
    )
    if ended.case is None:
        return Outcome(result)
    case = ended.case
    if may_call and ended.cause in _SHRUNK_CAUSES:
        inputs = _shrunk(examination, case, lambda i: _recurs(examination, ended, i))
        case = replace(case, inputs=inputs)
    result.failure = input_failure(examination.contract.signature, case, ended.mode.name)
    result.failure.shrunk = case is not ended.case
    if misbehaved:
        result.failure.cause = Cause(id=str(ended.cause), kind="fault", text=str(ended))
    return _with_saved_input(examination.kernel, result, case, ended.mode)


def _shrunk(examination: Examination, case: Case, still_fails: Callable[[Inputs], bool]) -> Inputs:
    contract = examination.contract

    def accepts(inputs: Inputs) -> bool:
        return contract.admits(inputs) and still_fails(inputs)

    return shrink(contract.signature, case.inputs, examination.units(), accepts)


def _recurs(examination: Examination, ended: Ended, inputs: Inputs) -> bool:
    case = Case("a smaller input", inputs)
    try:
        examination.observe(case, ended.mode)
    except Raised:
        ordinary = examination.ordinary(
            examination.contract.signature.shape_of(case.inputs), examination.plan_for(case).dtype
        )
        return ended.cause == "raises" and not examination.raises(ordinary)
    except (WrongSignature, Misbehaviour):
        return False
    if ended.cause == "missing-refusal":
        return examination.contract.refuses(inputs)
    return str(ended) in map(str, examination.caller.misbehaviours)


def _mismatch(examination: Examination, check: str) -> Outcome:
    diagnosis = diagnose(examination)
    # To ask the cause at every step costs much, and the shrinking seldom leaves it.
    smallest = _smallest(examination, diagnosis.example, lambda _: True)
    if not diagnosis.covers(smallest):
        smallest = _smallest(examination, diagnosis.example, diagnosis.covers)
    result = blank_result(examination.kernel, check, "fail")
    result.failure = describe_mismatch(examination, smallest)
    result.failure.shrunk = smallest is not diagnosis.example
    result.failure.figures = illustrate(examination, diagnosis, smallest, result.failure.lines)
    result.failure.cause = diagnosis.cause
    result.pin = pins.of_mismatches(examination, diagnosis)
    if not examination.can_call:
        return Outcome(result)
    return _with_saved_input(examination.kernel, result, smallest.case, smallest.mode)


def _smallest(
    examination: Examination, start: Observation, has_the_cause: Callable[[Observation], bool]
) -> Observation:
    smallest = start
    if not (start.mode.shrinks and examination.can_call):
        return start
    output = next(each.output for each in start.comparisons if each.mismatches)

    def still_fails(inputs: Inputs) -> bool:
        nonlocal smallest
        try:
            observation = examination.observe(Case(start.case.label, inputs), start.mode)
        except (Raised, WrongSignature, Misbehaviour):
            return False
        # Shrinking must not wander off to another fault.
        first_wrong = next(
            (each.output for each in observation.comparisons if each.mismatches), None
        )
        if first_wrong != output or not has_the_cause(observation):
            return False
        smallest = observation
        return True

    _shrunk(examination, start.case, still_fails)
    return smallest


def describe_mismatch(examination: Examination, observation: Observation) -> Failure:
    """The observation's inputs, and the numbers that lead to its first wrong element."""
    comparison = next(each for each in observation.comparisons if each.mismatches)
    index, format = first_index(comparison.wrong), comparison.format
    failure = input_failure(examination.contract.signature, observation.case, observation.mode.name)
    failure.output, failure.index = comparison.output, list(index)
    if comparison.output in (*observation.outputs, *examination.contract.signature.views):
        failure.lines = examination.contract.trace_answer(
            observation.case.inputs, observation.outputs, comparison.output, index
        )
    expected = code_line("expected", format, comparison.expected[index])
    ends = {code_line("", format, end[index]).value for end in comparison.ends or ()} - {
        expected.value
    }
    if ends:
        expected.note = f"or {' or '.join(sorted(ends))}"
    actual = code_line("actual", format, comparison.actual[index])
    if actual.code == expected.code:
        actual.note = "but its own scale is not NaN, so the value is lost"
    failure.lines += [expected, actual]
    return failure


def _with_saved_input(kernel: Claim, result: Result, case: Case, mode: CallMode) -> Outcome:
    header = saved.header_for(kernel, result.check, case, mode.name)
    return Outcome(result, saved.dump(header, case.inputs))
