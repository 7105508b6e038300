"""Surviving a kernel that takes its xdist worker down.

Before each call, the worker writes the input to a file. If the worker dies, the controller
fetches it, and xdist starts a new worker for the remaining items.
"""

import faulthandler
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pydantic
import pytest

from bitparity.conformance.calling.caller import Misbehaviour
from bitparity.conformance.calling.interrupts import Interrupted, interruptible
from bitparity.conformance.calling.modes import CallMode
from bitparity.conformance.calling.source_lines import dumped_source_line
from bitparity.conformance.calling.startup import release_freed_memory
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Case
from bitparity.conformance.core.ports import ANY_SHAPE, Port
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.engine import pins, saved
from bitparity.conformance.engine.run import AFTER_A_CRASH, Outcome, run_check
from bitparity.conformance.judging.display import input_failure
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.conformance.plugin import workers
from bitparity.conformance.plugin.options import Part, options_of
from bitparity.conformance.plugin.recorder import Message
from bitparity.reference.base.arrays import Shape, row_major
from bitparity.reference.base.errors import InputError
from bitparity.reports.views.text import describe
from bitparity.reports.views.writing import writing

_MOST_SPOOLED_BYTES = 1 << 26
# What a check of so many elements frees is too much for every worker to keep.
_MANY_ELEMENTS = 1 << 22

ON_HOST = "BITPARITY_HOST_SANITIZER"

_HOST_FINDING = re.compile(r"^SUMMARY: AddressSanitizer: (.*)|^(.*: runtime error: .*)", re.M)
_FINDING = re.compile(
    r"========= (?:Error: |Warning: )?(Invalid|Uninitialized|Race|Barrier error|Potential).*"
)
_LINES_SHOWN = 4


class _Call(pydantic.BaseModel):
    """What the spool says of one call. The line before it is a header for the whole check."""

    case: str
    manner: str
    dtypes: dict[str, str]
    shapes: dict[str, Shape]


class Spool(Part):
    """In a worker: the files that tell the controller what it was doing, should it die."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        folder = workers.spool_folder(workers.spool_name(config.workerinput))
        cleanup = ExitStack()
        config.add_cleanup(cleanup.close)
        cleanup.enter_context(interruptible())
        cleanup.callback(workers.discard, folder.name)
        with writing(folder):
            folder.mkdir(mode=0o700)
            self.item, self.call, self.fault = (
                os.open(folder / name, os.O_CREAT | os.O_WRONLY) for name in workers.SPOOLED
            )
        faulthandler.enable(self.fault, all_threads=False)
        self.folder, self.sanitizer = folder, _SanitizerLog()

    def run(self, kernel: Kernel, check: str, if_it_dies: Message) -> Outcome:
        header = saved.header_for(kernel, check, Case("", {}), "")
        self.header = header.model_dump_json().encode() + b"\n"
        self.spooled: tuple[Case, CallMode] | None = None
        with writing(self.folder):
            os.pwrite(self.item, if_it_dies.model_dump_json().encode(), 0)
            os.pwrite(self.call, b"\n", 0)
        try:
            outcome = run_check(kernel, check, self.options.settings(), self._around_call)
            if outcome.result.status == "crash":
                self._retire_worker(outcome.result.reason)
            if outcome.result.largest.get("elements", 0) >= _MANY_ELEMENTS:
                release_freed_memory()
            return outcome
        except Interrupted as error:
            # If the whole run is being stopped, the controller has been told too.
            self._retire_worker(f"It was sent {error}.")
        except KeyboardInterrupt:
            self._retire_worker("It raised KeyboardInterrupt.")
        finally:
            os.ftruncate(self.item, 0)

    @contextmanager
    def _around_call(self, case: Case, mode: CallMode) -> Iterator[None]:
        if self.spooled != (case, mode):
            self.spooled = case, mode
            with writing(self.folder):
                os.pwritev(self.call, self._stored(case, mode), 0)
        # Unlike a signal, this watchdog also stops C code that holds the GIL.
        faulthandler.dump_traceback_later(self.options.timeout, exit=True, file=self.fault)
        try:
            with _keeping_host_findings(self.fault):
                yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            self.sanitizer.raise_for_news()

    def _stored(self, case: Case, mode: CallMode) -> list[bytes | memoryview]:
        if sum(array.nbytes for array in case.inputs.values()) > _MOST_SPOOLED_BYTES:
            return [b"\n"]
        call = _Call(
            case=case.label,
            manner=mode.name,
            dtypes={name: saved.name_of(array.dtype) for name, array in case.inputs.items()},
            shapes={name: array.shape for name, array in case.inputs.items()},
        )
        arrays = (row_major(each).reshape(-1).view(np.uint8).data for each in case.inputs.values())
        return [self.header, call.model_dump_json().encode() + b"\n", *arrays]

    def _retire_worker(self, reason: str) -> NoReturn:
        """Ends the check as a crash. A poisoned CUDA context lasts as long as its process."""
        os.write(self.fault, reason.encode())
        os._exit(1)


def rewrite_crash_report(report: pytest.TestReport, config: pytest.Config) -> None:
    """In the controller: turns xdist's notice of a dead worker into a result."""
    item, call, fault = workers.remains_of(report.node) or (b"", b"", b"")
    if not item:
        return
    message = Message.model_validate_json(item)
    result, said = message.result, fault.decode(errors="replace")
    last_words = said.partition("\n")[0]
    if finding := host_finding(said):
        result.reason = f"The sanitiser reports: {finding}"
    elif last_words.startswith("Timeout"):
        result.status = "timeout"
        result.reason = f"One call ran past the timeout of {options_of(config).timeout:g} s."
    elif last_words.startswith("Fatal Python error: "):
        result.reason = f"The process died: {last_words.removeprefix('Fatal Python error: ')}."
    else:
        result.reason = last_words or "The process exited, or was killed."
    if line := dumped_source_line(said):
        result.reason += f" It was at {line}."
    result.pin, result.left_out = result.status, [AFTER_A_CRASH]
    with suppress(ValueError):
        header, case = _read_call(call)
        result.pin = pins.of_details(result.status, [f"{case.main.dtype} {case.label}"])
        result.failure = input_failure(_signature_of(header), case, header.manner)
        message.saved_input = saved.dump(header, case.inputs)
    message.apply_known_failures(config)
    report.when, report.longrepr = "call", describe(result)
    if not result.failed:
        report.outcome, report.wasxfail = "skipped", result.reason
    report.parity = message.model_dump_json()  # type: ignore[attr-defined]


def _signature_of(header: saved.Header) -> Signature:
    try:
        return get_contract(header.contract, header.options).signature
    except InputError:
        # Only the worker has seen a registered contract, whose arguments are its inputs.
        return Signature(inputs=tuple(Port(name, ANY_SHAPE) for name in header.dtypes), outputs=())


def _read_call(stored: bytes) -> tuple[saved.Header, Case]:
    header, line, data = stored.split(b"\n", 2)
    call = _Call.model_validate_json(line)
    inputs, offset = {}, 0
    for name, shape in call.shapes.items():
        dtype = saved.dtype_named(call.dtypes[name])
        inputs[name] = np.frombuffer(data, dtype, int(np.prod(shape)), offset).reshape(shape)
        offset += inputs[name].nbytes
    own = call.model_dump(exclude={"shapes"})
    return saved.Header.model_validate_json(header).model_copy(update=own), Case(call.case, inputs)


@contextmanager
def _keeping_host_findings(descriptor: int) -> Iterator[None]:
    """The host's sanitisers write to stderr and end the process, which loses pytest's capture."""
    if ON_HOST not in os.environ:
        yield
        return
    captured = os.dup(2)
    os.dup2(descriptor, 2)
    try:
        yield
    finally:
        os.dup2(captured, 2)
        os.close(captured)


def host_finding(last_words: str) -> str | None:
    found = _HOST_FINDING.search(last_words)
    # The folder of a source is the temporary one in which it was built.
    return re.sub(r"(?<!\S)/\S*/", "", found[1] or found[2]) if found else None


class _SanitizerLog:
    """What compute-sanitizer has reported since the last look."""

    def __init__(self) -> None:
        name = os.environ.get("BITPARITY_SANITIZER_LOG")
        self.path, self.read = name and Path(name), 0

    def raise_for_news(self) -> None:
        if not self.path or not self.path.exists():
            return
        text = self.path.read_text(errors="replace")
        news, self.read = text[self.read :], len(text)
        if found := _FINDING.search(news):
            lines = news[found.start() :].replace("=========", "").splitlines()[:_LINES_SHOWN]
            raise Misbehaviour(
                "sanitizer", f"compute-sanitizer reports: {' '.join(' '.join(lines).split())}"
            )
