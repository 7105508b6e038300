"""One mutant's trial, in a fork: a witness that it differs, then its first failing check."""

import gc
import importlib
import json
import mmap
import os
import resource
import signal
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any
from unittest import mock

from bitparity.conformance.adapters.raw_cuda import kernels_in_file
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine import run as engine
from bitparity.conformance.engine.declaring import make_kernel
from mutation import witnesses
from mutation.mutant import Mutant
from mutation.scoring import first_failure, score
from mutation.subjects.table import Subject
from mutation.tally import ORIGINAL_FAILS, Row

# The diagnosis imports these when it needs them, which would cost each fork a second.
for _module in ("torch._dynamo", "bitparity.conformance.tracing.suspects.twins"):
    importlib.import_module(_module)

_CPU_SECONDS_FOR_A_CALL, _CPU_SECONDS_FOR_A_TRIAL, _MOST_BYTES = 3, 60, 8 << 30
# Shared with the forks. It is 1 while one of them is inside its mutant.
_IN_KERNEL = mmap.mmap(-1, 1)


@dataclass(eq=False)
class Bench:
    """A subject, with what its mutants' trials share."""

    subject: Subject

    def __post_init__(self) -> None:
        self._passes: dict[str, bool] = {}

    @cached_property
    def original(self) -> Kernel:
        kernel, keywords = self.subject.kernel, self.subject.keywords
        if isinstance(kernel, Path):
            return kernels_in_file(kernel, "", None, keywords)[0]
        return make_kernel(kernel, self.subject.contract or kernel, **keywords)

    @cached_property
    def candidates(self) -> list[witnesses.Candidate]:
        return witnesses.candidates(self.subject, self.original)

    def passes(self, check: str) -> bool:
        if check not in self._passes:
            result = engine.run_check(self.original, check, Settings()).result
            self._passes[check] = not result.failed
        return self._passes[check]

    def trial(self, mutant: Mutant) -> Row:
        # Both are done here so that every fork starts warm.
        if not (self.candidates and self.passes("values")):
            raise SystemExit(f"{self.subject.name} fails as it stands.")
        with tempfile.TemporaryDirectory() as folder:
            row = _in_a_fork(lambda: self._outcome(mutant, Path(folder)))
        if "check" in row and not self.passes(row["check"]):
            return row | {"score": "bitparity failed", "cause": ORIGINAL_FAILS}
        return row

    def _kernel(self, mutant: Mutant, folder: Path) -> Kernel:
        function = mutant.build()
        if isinstance(self.subject.kernel, Path):
            # Thousands of builds have no place in the user's cache.
            os.environ["BITPARITY_CACHE_DIR"] = str(folder)
            (copy := folder / self.subject.name).write_text(function)
            function = kernels_in_file(copy, "", None, self.subject.keywords)[0].function
        return Kernel(**vars(self.original) | {"function": _watched(function)})

    def _outcome(self, mutant: Mutant, folder: Path) -> Row:
        kernel = self._kernel(mutant, folder)
        try:
            difference, label = witnesses.witness(kernel, self.candidates, self.subject.freedom)
        except Exception as error:
            return {"score": "kernel raised", "cause": repr(error)[:100]}
        if difference == "none":
            return {"score": "no witness"}
        # Neither a smaller input nor a figure bears on the cause, and they cost as much.
        with (
            mock.patch.object(engine, "shrink", lambda signature, inputs, *more: inputs),
            mock.patch.object(engine, "illustrate", return_value=[]),
        ):
            result = first_failure(kernel)
        row: Row = {"score": score(result, self.subject, mutant), "witness": label}
        if difference == "slight" and row["score"] != "bitparity failed":
            row["score"] = "slight, failed" if result else "slight, passed"
        if result:
            cause = result.failure and result.failure.cause
            told = (
                cause.model_dump(include={"id", "text", "alternatives", "details"}) if cause else 0
            )
            row |= {"check": result.check, "cause": told or result.reason}
        return row


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        _IN_KERNEL[0] = 1
        signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_FOR_A_CALL)
        try:
            return function(*arguments, **keywords)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            _IN_KERNEL[0] = 0

    return watched


def _in_a_fork(work: Callable[[], Row]) -> Row:
    """A death counts against bitparity unless it comes inside the mutant."""
    reading, writing = os.pipe()
    _IN_KERNEL[0] = 0
    if (child := os.fork()) == 0:
        try:
            # A collection would copy every page that holds an object.
            gc.freeze()
            resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS_FOR_A_TRIAL,) * 2)
            resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES,) * 2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.write(writing, json.dumps(work()).encode())
        except Exception as error:
            os.write(
                writing, json.dumps({"score": "bitparity failed", "cause": repr(error)}).encode()
            )
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        said = pipe.read()
    _, status, used = os.wait4(child, 0)
    row: Row = (
        json.loads(said)
        if said
        else {
            "score": "kernel crashed or hung" if _IN_KERNEL[0] else "bitparity failed",
            "cause": signal.strsignal(os.WTERMSIG(status))
            if os.WIFSIGNALED(status)
            else "it exited",
        }
    )
    return row | {"seconds": round(used.ru_utime + used.ru_stime, 2)}
