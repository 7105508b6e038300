"""One check of one kernel while it runs: the calls made, and what they showed."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from bitparity.conformance.acceptance import Comparison
from bitparity.conformance.calling.caller import Caller, Misbehaviour
from bitparity.conformance.calling.manners import PLAIN, Manner
from bitparity.conformance.contracts.base import Outputs
from bitparity.conformance.contracts.ports import WrongSignature
from bitparity.conformance.digests import with_codes, with_inputs
from bitparity.conformance.inputs.plan import Case, Plan
from bitparity.conformance.kernel import Kernel
from bitparity.conformance.settings import Settings
from bitparity.conformance.watchdog import watched
from bitparity.device.program import CompileError
from bitparity.reference.arrays import FLOAT_DTYPES, DType, Shape
from bitparity.reference.errors import SetupError
from bitparity.reports.record import OutputCount, Status

# Surrounds every call, so that a crash or a hang can be traced to its input.
Watch = Callable[[Case, Manner], AbstractContextManager[object]]

_KEPT_ELEMENTS = 1 << 22


@dataclass(frozen=True, eq=False)
class Observation:
    case: Case
    manner: Manner
    outputs: Outputs
    comparisons: list[Comparison]

    @property
    def mismatches(self) -> int:
        return sum(comparison.mismatches for comparison in self.comparisons)


class Ended(Exception):
    """The check cannot go on. `cause` is set if the kernel misbehaved in a known way."""

    def __init__(
        self,
        status: Status,
        reason: str,
        case: Case | None = None,
        manner: Manner = PLAIN,
        cause: str | None = None,
    ) -> None:
        super().__init__(reason)
        self.status, self.case, self.manner, self.cause = status, case, manner, cause


class Raised(Exception):
    """The kernel raised an exception."""


class Examination:
    def __init__(
        self, kernel: Kernel, settings: Settings, watch: Watch | None = None, can_call: bool = True
    ) -> None:
        self.can_call = can_call
        self.kernel, self.contract, self.settings = kernel, kernel.contract, settings
        self.caller = Caller(kernel)
        self._watch: Watch = watch or (lambda case, manner: watched("calling", kernel.name))
        self.cases = 0
        self.inputs_digest = ""
        self.counts: dict[str, OutputCount] = {}
        self.passing: list[Observation] = []
        self.failing: list[Observation] = []
        # Where the kernel cannot be called: what it gave in other checks, for the diagnosis.
        self.recorded: list[Observation] = []
        self.refusals: list[str] = []
        self.notes: list[str] = []

    def aside(self) -> "Examination":
        """For calls that are watched like this one's, but are no part of its result."""
        return Examination(self.kernel, self.settings, self._watch, self.can_call)

    def skips(self, check: str) -> bool:
        return check in (*self.settings.skip, *self.kernel.skip)

    def plans(self) -> Iterator[Plan]:
        """One for each dtype that the kernel takes."""
        for name in self.kernel.dtypes if self.contract.takes_values else ("float32",):
            yield self.plan(FLOAT_DTYPES[name])

    def plan(self, dtype: DType) -> Plan:
        first, *_, last = self.kernel.multiple_of
        rows, columns = map(math.lcm, self.contract.grain, (first, last))
        nonfinite = not self.skips("nonfinite")
        return Plan(self.settings.profile, dtype, (rows, columns), self.contract.experts, nonfinite)

    def plan_for(self, case: Case) -> Plan:
        return self.plan(case.main.dtype if self.contract.takes_values else FLOAT_DTYPES["float32"])

    def ordinary(self, shape: Shape, dtype: DType) -> Case:
        inputs = self.contract.ordinary(shape, dtype)
        return Case(f"ordinary values of shape {list(shape)}", inputs, is_ordinary=True)

    def guarded(self, case: Case, manner: Manner, call: Callable[[], Outputs]) -> Outputs:
        """Runs a call under the watch, and sorts out what it may raise."""
        try:
            with self._watch(case, manner):
                return call()
        except Misbehaviour as error:
            if self.caller.context_error():
                raise Ended(
                    "crash", f"It poisoned the CUDA context; {error}", case, manner
                ) from None
            raise
        except (WrongSignature, SetupError):
            raise
        except CompileError as error:
            raise Ended("error", str(error)) from None
        except (Exception, SystemExit) as error:
            if sticky := self.caller.context_error():
                raise Ended(
                    "crash", f"It poisoned the CUDA context: {sticky}", case, manner
                ) from None
            raise Raised(_describe(error)) from None

    def observe(self, case: Case, manner: Manner = PLAIN) -> Observation:
        """One judged call, which is not counted."""
        outputs = self.guarded(case, manner, lambda: manner.call(self.caller, case.inputs))
        return self.judged(case, manner, outputs)

    def judged(self, case: Case, manner: Manner, outputs: Outputs) -> Observation:
        return Observation(case, manner, outputs, self.contract.judge(case.inputs, outputs))

    def run(
        self, case: Case, manner: Manner = PLAIN, *, quietly: bool = False
    ) -> Observation | None:
        """One counted call. None if the kernel refused it, which `quietly` leaves unreported."""
        try:
            observation = self.observe(case, manner)
        except Misbehaviour as error:
            raise Ended("fail", str(error), case, manner, error.cause) from None
        except WrongSignature as error:
            given = f"for an input of shape {list(case.main.shape)}"
            raise Ended("error", self.kernel.wrong_signature(f"{error} {given}")) from None
        except Raised as error:
            self._account_for(error, case, manner, quietly)
            return None
        if self.contract.refuses(case.inputs):
            text = "it answers where its recipe refuses the input with an error"
            raise Ended("fail", text, case, manner, "missing-refusal")
        self.count(observation)
        return observation

    def count(self, observation: Observation) -> None:
        self.cases += 1
        self.inputs_digest = with_inputs(self.inputs_digest, observation.case.inputs)
        for comparison in observation.comparisons:
            self.credit(
                comparison.output, comparison.elements, comparison.mismatches, comparison.open
            )
            count = self.counts[comparison.output]
            count.digest = with_codes(count.digest, comparison.actual)
            self.notes += [note for note in comparison.notes if note not in self.notes]
        kept, room = (self.failing, 8) if observation.mismatches else (self.passing, 1)
        if sum(each.case.main.size for each in kept) < room * _KEPT_ELEMENTS:
            kept.append(observation)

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

    def _account_for(self, error: Raised, case: Case, manner: Manner, quietly: bool) -> None:
        """Tells a refused shape or view from an error, by changing one thing at a time."""
        plan, shape = self.plan_for(case), self.contract.shape_of(case.inputs)
        if self.raises(self.ordinary(shape, plan.dtype)):
            plain = self.ordinary(plan.plain_shape(), plan.dtype)
            if self.raises(plain):
                hint = (
                    "If it needs another device, dtype or size, declare device, dtypes or "
                    "multiple_of."
                )
                reason = f"It raises on {plan.dtype} even in a plain shape: {error}\n{hint}"
                raise Ended("error", reason, plain)
            refused = f"shape {list(shape)}"
        elif manner is not PLAIN and not self.raises(case):
            refused = manner.name
        elif self.contract.refuses(case.inputs):
            self.cases += 1
            self.credit("refusals", 1)
            return
        else:
            raise Ended(
                "error", f"It raises because of the values: {error}", case, manner, "raises"
            )
        if not quietly and not any(line.startswith(f"{refused}:") for line in self.refusals):
            self.refusals.append(f"{refused}: {error}")


def _describe(error: BaseException) -> str:
    message = "\n".join(str(error).strip().splitlines()[:6])[:1000]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"
