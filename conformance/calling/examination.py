"""One check of one kernel while it runs: the calls made, and what they showed."""

import hashlib
import math
import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from bitparity.conformance.calling.caller import Caller, Misbehaviour
from bitparity.conformance.calling.digests import with_codes, with_inputs
from bitparity.conformance.calling.memo import Memo
from bitparity.conformance.calling.modes import PLAIN, CallMode
from bitparity.conformance.calling.source_lines import source_line
from bitparity.conformance.calling.watchdog import watched
from bitparity.conformance.core.contract import Outputs
from bitparity.conformance.core.declarations import UNLIMITED
from bitparity.conformance.core.kernel import Claim, Kernel
from bitparity.conformance.core.plan import Case, Plan
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.core.storage import WrongSignature
from bitparity.conformance.inputs.shapes import shapes_for
from bitparity.conformance.judging.judge import Comparison, judge
from bitparity.device.runtime.program import CompileError
from bitparity.reference.base.arrays import FLOAT_DTYPES, DType, Shape, chunks
from bitparity.reference.base.errors import SetupError
from bitparity.reports.model.record import OutputCount, Status

# Surrounds every call, so that a crash or a hang can be traced to its input.
Watch = Callable[[Case, CallMode], AbstractContextManager[object]]

_KEPT_ELEMENTS = 1 << 22


@dataclass(frozen=True, eq=False)
class Observation:
    case: Case
    mode: CallMode
    outputs: Outputs
    comparisons: list[Comparison]

    @property
    def mismatches(self) -> int:
        return sum(comparison.mismatches for comparison in self.comparisons)

    @property
    def unjudged(self) -> int:
        masks = (each.unjudged for each in self.comparisons if each.unjudged is not None)
        return sum(int(np.count_nonzero(mask)) for mask in masks)


class Ended(Exception):
    """A call, or if it is raised the whole check, came to something other than a comparison.

    `cause` is set if the kernel misbehaved in a known way. `detail` tells this occurrence from
    others with that cause, for the pin.
    """

    def __init__(
        self,
        status: Status,
        reason: str,
        case: Case | None = None,
        mode: CallMode = PLAIN,
        cause: str | None = None,
        detail: str | None = None,
    ) -> None:
        super().__init__(reason)
        self.status, self.case, self.mode, self.cause = status, case, mode, cause
        self.detail = reason if detail is None else detail


class Raised(Exception):
    """The kernel raised an exception of the type named `kind`."""

    def __init__(self, error: BaseException) -> None:
        self.kind = type(error).__name__
        message = "\n".join(str(error).strip().splitlines()[:6])[:1000]
        stack = traceback.extract_tb(error.__traceback__)
        own = source_line((each.filename, each.lineno, each.name) for each in reversed(stack))
        place = own or f"{Path(stack[-1].filename).name}:{stack[-1].lineno}"
        super().__init__(f"{self.kind}: {message} ({place})")


class Examination:
    """For a mere claim, outputs can be judged and counted, but nothing can be called."""

    def __init__(self, kernel: Claim, settings: Settings, watch: Watch | None = None) -> None:
        self.kernel, self.contract, self.settings = kernel, kernel.contract, settings
        self.can_call = isinstance(kernel, Kernel)
        self._watch: Watch = watch or (lambda case, mode: watched("calling", kernel.name))
        self.cases = 0
        self.inputs_digest = ""
        self.counts: dict[str, OutputCount] = {}
        self.passing: list[Observation] = []
        self.failing: list[Observation] = []
        # The elements that may still be kept, by whether the call was wrong.
        self._room = {False: _KEPT_ELEMENTS, True: 8 * _KEPT_ELEMENTS}
        # Where the kernel cannot be called: what it gave in other checks, for the diagnosis.
        self.recorded: list[Observation] = []
        self.refusals: list[str] = []
        self.notes: list[str] = []
        self.left_out: list[str] = []
        # What went wrong besides mismatches. The check goes on, so that none of it hides the rest.
        self.incidents: list[Ended] = []
        self.broken_dtypes: set[DType] = set()
        # Of where the kernel was wrong and what it gave there, and of all that those calls gave.
        self.wrong_bits, self.failing_bits = hashlib.sha256(), hashlib.sha256()
        self.has_every_failure = True
        self.shapes: dict[Shape, None] = {}
        self.largest: dict[str, int] = {}
        self.latest_seconds = 0.0
        # By shape, dtype and mode: a call with unjudged outputs, and whether one had none.
        self._vague: dict[object, Observation] = {}
        self._sharp: set[object] = set()

    @cached_property
    def caller(self) -> Caller:
        assert isinstance(self.kernel, Kernel)
        return Caller(self.kernel)

    def aside(self) -> "Examination":
        """For calls that are watched like this one's, but are no part of its result."""
        return Examination(self.kernel, self.settings, self._watch)

    def skips(self, check: str) -> bool:
        return check in (*self.settings.skip, *self.kernel.skip)

    def plans(self) -> Iterator[Plan]:
        """One for each dtype that the kernel takes."""
        for name in self.kernel.dtypes if self.contract.signature.takes_values else ("float32",):
            yield self.plan(FLOAT_DTYPES[name])

    def plan(self, dtype: DType) -> Plan:
        units = self.units()
        return Plan(
            self.settings.profile,
            dtype,
            (units[0], units[-1]) if units else (1, 1),
            self.contract.signature.experts,
            not self.skips("nonfinite"),
            units,
            self.kernel.max_shape or (UNLIMITED,) * len(units),
        )

    def plan_for(self, case: Case) -> Plan:
        return self.plan(
            case.main.dtype if self.contract.signature.takes_values else FLOAT_DTYPES["float32"]
        )

    def ordinary(self, shape: Shape, dtype: DType) -> Case:
        def make() -> Case:
            inputs = self.contract.ordinary(shape, dtype)
            return Case(f"ordinary values of shape {list(shape)}", inputs, is_ordinary=True)

        return Memo.of(self.kernel).ordinary(shape, dtype, make)

    def plain(self, plan: Plan) -> Case:
        return self.ordinary(shapes_for(self.contract, plan).plain(), plan.dtype)

    def report(self, incident: Ended) -> None:
        if not any(
            (i.cause, i.detail) == (incident.cause, incident.detail) for i in self.incidents
        ):
            self.incidents.append(incident)

    def leave_out(self, what: str) -> None:
        if what not in self.left_out:
            self.left_out.append(what)

    def guarded(self, case: Case, mode: CallMode, call: Callable[[], Outputs]) -> Outputs:
        """Runs a call under the watch, and sorts out what it may raise."""
        self.caller.forget_earlier_calls()
        started = time.perf_counter()
        try:
            with self._watch(case, mode):
                outputs = call()
        except Misbehaviour as error:
            if self.caller.context_error():
                raise Ended("crash", f"It poisoned the CUDA context; {error}", case, mode) from None
            raise
        except (WrongSignature, SetupError, KeyboardInterrupt):
            raise
        except CompileError as error:
            raise Ended("error", str(error), detail="CompileError") from None
        except BaseException as error:
            # pytest.skip and sys.exit raise no Exception.
            if sticky := self.caller.context_error():
                raise Ended(
                    "crash", f"It poisoned the CUDA context: {sticky}", case, mode
                ) from None
            raise Raised(error) from None
        self.latest_seconds = time.perf_counter() - started
        for each in self.caller.misbehaviours:
            self.report(_misbehaved(each, case, mode))
        return outputs

    def observe(self, case: Case, mode: CallMode = PLAIN) -> Observation:
        """One judged call, which is not counted."""
        outputs = self.guarded(case, mode, lambda: mode.call(self.caller, case.inputs))
        return self.judged(case, mode, outputs)

    def judged(self, case: Case, mode: CallMode, outputs: Outputs) -> Observation:
        anew = partial(judge, self.contract, case.inputs, outputs)
        return Observation(case, mode, outputs, Memo.of(self.kernel).verdict(case, outputs, anew))

    def run(
        self, case: Case, mode: CallMode = PLAIN, *, quietly: bool = False
    ) -> Observation | None:
        """One counted call. None if the kernel gave no answer.

        Under `quietly`, a refused shape is only listed as left out, since `shapes` reports those.
        """
        observation = self._answered(case, mode, quietly)
        if observation is None:
            return None
        if self.contract.refuses(case.inputs):
            text = "it answers where its recipe refuses the input with an error"
            self.report(Ended("fail", text, case, mode, "missing-refusal", case.label))
            return None
        self.count(observation)
        if observation.unjudged and self._place_of(observation) not in self._sharp:
            stand_in = self.stand_in_for(case)
            if stand_in and (answer := self._answered(stand_in, mode, quietly)):
                self.count(answer)
                others = shapes_for(self.contract, self.plan_for(case)).stand_ins
                self.leave_out(f"outputs whose bound would also accept zero; {others} stood in")
        return observation

    def stand_in_for(self, case: Case) -> Case | None:
        """A call in the same shape that is judged in full, where this one may not be."""
        own = shapes_for(self.contract, self.plan_for(case))
        if case.is_real or (exact := own.with_exact_sums(case.inputs)) is None:
            return None
        label = f"{own.stand_ins} of shape {list(self.contract.signature.shape_of(exact))}"
        return Case(label, exact, is_ordinary=True, is_required=case.is_required)

    def unjudged_calls(self) -> list[Observation]:
        """Those with unjudged outputs for which no other call has stood in, unless excused."""
        calls = []
        for each in (each for place, each in self._vague.items() if place not in self._sharp):
            shape = self.contract.signature.shape_of(each.case.inputs)
            if shapes_for(self.contract, self.plan_for(each.case)).may_go_unjudged(shape):
                self.leave_out(f"shape {list(shape)}, in which the ranges are too wide to judge")
            else:
                calls.append(each)
        return calls

    def _place_of(self, observation: Observation) -> object:
        case = observation.case
        if case.is_real:
            return case.label
        return self.contract.signature.shape_of(case.inputs), case.main.dtype, observation.mode.name

    def _answered(self, case: Case, mode: CallMode, quietly: bool) -> Observation | None:
        dtype = self.plan_for(case).dtype
        if dtype in self.broken_dtypes:
            return None
        try:
            try:
                return self.observe(case, mode)
            except Raised as error:
                self._account_for(error, case, mode, quietly)
        except Misbehaviour as error:
            self.report(_misbehaved(error, case, mode))
        except WrongSignature as error:
            shape = list(case.main.shape)
            reason = self.kernel.wrong_signature(f"{error} for an input of shape {shape}")
            self.report(Ended("error", reason, detail=f"{dtype} {error}"))
        except Ended as ended:
            if ended.status != "error":
                raise
            self.broken_dtypes.add(dtype)
            ended.detail = f"{dtype} {ended.detail}"
            self.report(ended)
        return None

    def count(self, observation: Observation, is_for_a_record: bool = True) -> None:
        self.cases += 1
        case = observation.case
        self.inputs_digest = with_inputs(self.inputs_digest, case.inputs)
        for comparison in observation.comparisons:
            self.credit(
                comparison.output, comparison.elements, comparison.mismatches, comparison.open
            )
            if is_for_a_record:
                count = self.counts[comparison.output]
                count.digest = with_codes(count.digest, comparison.actual)
            self.notes += [note for note in comparison.notes if note not in self.notes]
        shape = self.contract.signature.shape_of(case.inputs)
        self.count_sizes(shape)
        if case.is_ordinary:
            self.shapes[shape] = None
        if observation.unjudged:
            self._vague.setdefault(self._place_of(observation), observation)
        elif case.is_ordinary:
            self._sharp.add(self._place_of(observation))
            self._vague.pop(self._place_of(observation), None)
        self._keep(observation)

    def _keep(self, observation: Observation) -> None:
        is_wrong = observation.mismatches > 0
        has_room = self._room[is_wrong] > 0
        if has_room:
            (self.failing if is_wrong else self.passing).append(observation)
            shape = self.contract.signature.shape_of(observation.case.inputs)
            self._room[is_wrong] -= self.contract.signature.elements_in(shape)
        if is_wrong:
            self.has_every_failure &= has_room
            for each in observation.comparisons:
                # In parts, since a huge call's copies would take longer than its reference.
                wrong, actual = each.wrong.ravel(), each.actual.ravel()
                self.wrong_bits.update(wrong.data)
                for part in chunks(wrong.size):
                    self.wrong_bits.update(actual[part].compress(wrong[part]).tobytes())
                    self.failing_bits.update(actual[part].tobytes())

    def count_sizes(self, shape: Shape) -> None:
        names = ["experts"] * self.contract.signature.experts + list(
            self.contract.signature.multiples
        )
        sizes = dict(zip(names, (1, 1, *shape)[2 + len(shape) - len(names) :], strict=True))
        sizes["elements"] = self.contract.signature.elements_in(shape)
        if sizes["elements"]:
            self.largest = {name: max(n, self.largest.get(name, 0)) for name, n in sizes.items()}

    def count_again(self, observation: Observation) -> None:
        """For a further call that gave the very same bits."""
        self.cases += 1
        for each in observation.comparisons:
            self.credit(each.output, each.elements, each.mismatches, each.open)

    def credit(self, output: str, elements: int, mismatches: int = 0, left_open: int = 0) -> None:
        count = self.counts.setdefault(output, OutputCount(name=output))
        count.elements += elements
        count.mismatches += mismatches
        count.open += left_open

    def raises(self, case: Case) -> bool:
        try:
            self.guarded(case, PLAIN, lambda: self.caller.plainly(case.inputs))
        except Raised:
            return True
        except WrongSignature:
            return False
        return False

    def _account_for(self, error: Raised, case: Case, mode: CallMode, quietly: bool) -> None:
        """Tells a refused shape or view from an error, by changing one thing at a time."""
        plan, shape = self.plan_for(case), self.contract.signature.shape_of(case.inputs)
        if self.raises(self.ordinary(shape, plan.dtype)):
            plain = self.plain(plan)
            if self.raises(plain):
                hint = (
                    "If it needs another device, dtype or size, declare device, dtypes or "
                    "multiple_of."
                )
                reason = f"It raises on {plan.dtype} even in a plain shape: {error}\n{hint}"
                raise Ended("error", reason, plain, detail=error.kind)
            if case.is_required:
                self._report_refused_size(error, case, plan)
                return
            refused = f"shape {list(shape)}"
        elif mode is not PLAIN and not self.raises(case):
            refused = mode.name
        elif self.contract.refuses(case.inputs):
            self.cases += 1
            self.credit("refusals", 1)
            return
        else:
            reason = f"It raises because of the values: {error}"
            detail = f"{plan.dtype} {case.label} {error.kind}"
            self.report(Ended("error", reason, case, mode, "raises", detail))
            return
        if quietly:
            self.leave_out("some shapes, which it refuses")
        elif not any(line.startswith(f"{refused}:") for line in self.refusals):
            self.refusals.append(f"{refused}: {error}")

    def _report_refused_size(self, error: Raised, case: Case, plan: Plan) -> None:
        shape = self.contract.signature.shape_of(case.inputs)
        reason = f"It raises on shape {list(shape)}: {error}"
        # Only the first is shown, and the search for a way out takes many calls.
        if not any(each.cause == "refuses-size" for each in self.incidents):
            way_out = shapes_for(self.contract, plan).way_round(
                shape, lambda other: not self.raises(self.ordinary(other, plan.dtype))
            )
            reason += f"\nIf that is intended, declare {way_out}." if way_out else ""
        detail = f"{plan.dtype} {shape} {error.kind}"
        self.report(Ended("error", reason, case, PLAIN, "refuses-size", detail))

    def units(self) -> Shape:
        """What both the contract and the kernel need each size to be a multiple of."""
        own = tuple(self.contract.signature.multiples.values())
        return tuple(map(math.lcm, own, self.kernel.declared.get("multiple_of", (1,) * len(own))))


def _misbehaved(error: Misbehaviour, case: Case, mode: CallMode) -> Ended:
    # How far a stray access goes depends on the shape.
    detail = re.sub(r"[\d,]+( bytes?)?", "", str(error))
    return Ended("fail", str(error), case, mode, error.cause, detail)
