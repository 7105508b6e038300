"""Surviving a kernel that takes its xdist worker down.

Before each call, the worker writes the input to a file. If the worker dies, the controller
fetches it, and xdist starts a new worker for the remaining items.
"""

import faulthandler
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest

from bitparity.conformance.calling.interrupts import Interrupted, interruptible
from bitparity.conformance.calling.modes import CallMode
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Case
from bitparity.conformance.engine import pins, saved
from bitparity.conformance.engine.known import apply_known_failures
from bitparity.conformance.engine.run import AFTER_A_CRASH
from bitparity.conformance.judging.display import input_failure
from bitparity.conformance.plugin import remains
from bitparity.conformance.plugin.message import Message
from bitparity.conformance.plugin.options import known_failures_of
from bitparity.conformance.plugin.sanitizer_log import (
    SanitizerLog,
    host_finding,
    keeping_host_findings,
)
from bitparity.reports.views.text import describe
from bitparity.reports.views.writing import writing

_SPOOL = pytest.StashKey["Spool"]()
_MOST_SPOOLED_BYTES = 1 << 26


class _Call(saved.Header):
    shapes: dict[str, list[int]]


class Spool:
    """Outside a worker it does nothing, since nobody would be left to read it."""

    def __init__(self, config: pytest.Config) -> None:
        worker = getattr(config, "workerinput", None)
        self.folder = None if worker is None else remains.folder_of(remains.folder_name(worker))
        self.timeout = config.option.parity_timeout
        self.sanitizer = SanitizerLog()
        if self.folder is not None:
            cleanup = ExitStack()
            config.add_cleanup(cleanup.close)
            cleanup.enter_context(interruptible())
            cleanup.callback(remains.discard, self.folder.name)
            with writing(self.folder):
                self.folder.mkdir(mode=0o700)
                self.item, self.call, self.fault = (
                    os.open(self.folder / name, os.O_CREAT | os.O_WRONLY) for name in remains.FILES
                )
            faulthandler.enable(self.fault, all_threads=False)

    @classmethod
    def of(cls, config: pytest.Config) -> "Spool":
        if _SPOOL not in config.stash:
            config.stash[_SPOOL] = cls(config)
        return config.stash[_SPOOL]

    @contextmanager
    def watching(self, kernel: Kernel, if_it_dies: Message) -> Iterator["Spool"]:
        self.kernel, self.check = kernel, if_it_dies.result.check
        self.spooled: tuple[Case, CallMode] | None = None
        if self.folder is not None:
            with writing(self.folder):
                os.pwrite(self.item, if_it_dies.model_dump_json().encode(), 0)
                os.pwrite(self.call, b"\n", 0)
        try:
            yield self
        except KeyboardInterrupt as error:
            # If the whole run is being stopped, the controller has been told too.
            how = (
                f"was sent {error}"
                if isinstance(error, Interrupted)
                else "raised KeyboardInterrupt"
            )
            self.retire_worker(f"It {how}.")
            raise
        finally:
            if self.folder is not None:
                os.ftruncate(self.item, 0)

    @contextmanager
    def around_call(self, case: Case, manner: CallMode) -> Iterator[None]:
        if self.folder is None:
            yield
            return
        if self.spooled != (case, manner):
            self.spooled = case, manner
            with writing(self.folder):
                os.pwritev(self.call, self._stored(case, manner), 0)
        # Unlike a signal, this watchdog also stops C code that holds the GIL.
        faulthandler.dump_traceback_later(self.timeout, exit=True, file=self.fault)
        try:
            with keeping_host_findings(self.fault):
                yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            self.sanitizer.raise_for_news()

    def _stored(self, case: Case, manner: CallMode) -> list[bytes]:
        if sum(array.nbytes for array in case.inputs.values()) > _MOST_SPOOLED_BYTES:
            return [b"\n"]
        header = saved.header_for(self.kernel, self.check, case, manner.name)
        shapes = {name: list(array.shape) for name, array in case.inputs.items()}
        line = _Call(**vars(header), shapes=shapes).model_dump_json().encode() + b"\n"
        return [line, *(array.tobytes() for array in case.inputs.values())]

    def retire_worker(self, reason: str) -> None:
        """Ends the check as a crash. A poisoned CUDA context lasts as long as its process."""
        if self.folder is not None:
            os.write(self.fault, reason.encode())
            os._exit(1)


def rewrite_crash_report(report: pytest.TestReport, config: pytest.Config) -> None:
    """In the controller: turns xdist's notice of a dead worker into a result."""
    item, call, fault = remains.remains_of(report.node) or (b"", b"", b"")
    if not item:
        return
    message = Message.model_validate_json(item)
    result, said = message.result, fault.decode(errors="replace")
    last_words = said.partition("\n")[0]
    if finding := host_finding(said):
        result.reason = f"The sanitiser reports: {finding}"
    elif last_words.startswith("Timeout"):
        result.status = "timeout"
        result.reason = f"One call ran past the timeout of {config.option.parity_timeout:g} s."
    elif last_words.startswith("Fatal Python error: "):
        result.reason = f"The process died: {last_words.removeprefix('Fatal Python error: ')}."
    else:
        result.reason = last_words or "The process exited, or was killed."
    result.pin, result.left_out = result.status, [AFTER_A_CRASH]
    with suppress(ValueError):
        header, case = _read_call(call)
        result.pin = pins.of_details(result.status, [f"{case.main.dtype} {case.label}"])
        result.failure = input_failure(case, header.manner)
        message.saved_input = saved.dump(header, case.inputs)
    apply_known_failures(
        result,
        known_failures_of(config),
        message.environment.machine if message.environment else {},
    )
    report.when, report.longrepr = "call", describe(result)
    if not result.failed:
        report.outcome, report.wasxfail = "skipped", result.reason
    report.parity = message.model_dump_json()  # type: ignore[attr-defined]


def _read_call(stored: bytes) -> tuple[saved.Header, Case]:
    line, _, data = stored.partition(b"\n")
    call = _Call.model_validate_json(line)
    inputs, offset = {}, 0
    for name, shape in call.shapes.items():
        dtype = saved.dtype_named(call.dtypes[name])
        inputs[name] = np.frombuffer(data, dtype, int(np.prod(shape)), offset).reshape(shape)
        offset += inputs[name].nbytes
    return saved.Header.model_validate_json(line), Case(call.case, inputs)
