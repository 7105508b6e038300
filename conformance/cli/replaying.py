"""`bitparity replay`: a saved failure, run again in a process of its own."""

import faulthandler
import multiprocessing
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from bitparity.conformance import saved
from bitparity.conformance.inputs.plan import Case
from bitparity.conformance.kernel import Kernel
from bitparity.conformance.plugin import DEFAULT_TIMEOUT
from bitparity.conformance.settings import Settings, checked_timeout
from bitparity.conformance.startup import lasting_objects
from bitparity.reference.arrays import FLOAT_DTYPES
from bitparity.reference.errors import BitparityError, InputError, one_of
from bitparity.reports.text import counts_sentence, describe, printable, title

if TYPE_CHECKING:
    from bitparity.conformance.examination import Examination

# A race does not show on every call.
_CALLS = 20
_PASSES, _WRONG_CALL, _STILL_FAILS = 0, 2, 3


def replay_in_a_process(
    path: Path, spec: str | None, device: str | None, timeout: float | None
) -> int:
    saved.load(path)
    seconds = checked_timeout(DEFAULT_TIMEOUT if timeout is None else timeout)
    process = multiprocessing.get_context("spawn").Process(
        target=_replay, args=(path, spec, device, seconds)
    )
    process.start()
    process.join()
    status = process.exitcode or 0
    if status in (_PASSES, _WRONG_CALL):
        return status
    if status != _STILL_FAILS:
        how = (
            f"died of {signal.Signals(-status).name}"
            if status < 0
            else "exited, or ran past its timeout"
        )
        print(f"It still fails: the process {how}.")
    return 1


def _replay(path: Path, spec: str | None, device: str | None, timeout: float) -> None:
    with lasting_objects():
        from bitparity.conformance.calling.caller import require_setup
        from bitparity.conformance.calling.manners import MANNERS
        from bitparity.conformance.engine import run_check

    try:
        header, inputs = saved.load(path)
        kernel = _kernel(header, spec or _located(header.origin, path), device or header.device)
        require_setup(kernel)
        manner = MANNERS[one_of("manner", header.manner, MANNERS)]
        # These are not the arguments' names where a contract packs or joins its inputs.
        needed = kernel.contract.smallest_inputs(FLOAT_DTYPES["float16"])
        if not needed.keys() <= inputs.keys():
            raise InputError(
                f"{path} holds {', '.join(inputs) or 'nothing'}, but {header.contract} takes "
                f"{', '.join(needed)}."
            )
    except BitparityError as error:
        print(f"bitparity: {printable(str(error))}", file=sys.stderr)
        sys.exit(_WRONG_CALL)

    def call(examination: "Examination") -> None:
        for _ in range(_CALLS if manner.shrinks else 1):
            if not examination.failing:
                examination.run(Case(header.case, inputs), manner)

    faulthandler.dump_traceback_later(timeout, exit=True)
    result = run_check(kernel, header.check, Settings(), procedure=call).result
    if result.status == "pass":
        print(printable(f"It passes now: {title(result)}. {counts_sentence(result)}"))
        return
    print(describe(result))
    sys.exit(_STILL_FAILS)


def _located(origin: str, saved_at: Path) -> str:
    """A kernel's path is relative to where the run began, which is usually above its report."""
    file = origin.partition(":")[0]
    if file.endswith((".py", ".cu")) and not Path(file).exists():
        for folder in saved_at.resolve().parents:
            if (folder / file).exists():
                return f"{folder}/{origin}"
    return origin


def _kernel(header: saved.Header, origin: str, device: str) -> Kernel:
    from bitparity.conformance.in_tree import in_tree_kernel
    from bitparity.conformance.libraries.discovery import library_kernels
    from bitparity.conformance.loading import load_kernels
    from bitparity.device.targets import get_target

    kind, _, detail = origin.partition(":")
    found: list[Kernel | None]
    if kind == "in-tree":
        target = get_target("host" if device == "cpu" else device)
        found = [
            in_tree_kernel(
                header.contract, header.options, target, Path(detail) if detail else None
            )
        ]
    elif kind == "library":
        claim = header.kernel, header.contract, header.options
        found = [
            k
            for k in library_kernels(detail, device)
            if (k.name, k.contract.name, k.contract.options) == claim
        ]
    elif origin:
        print(printable(f"Loading {origin}"), flush=True)
        keywords = {**header.options, **header.declarations, "skip": [], "device": device}
        found = list(load_kernels(origin, header.contract, keywords))
    else:
        found = []
    if not found or found[0] is None:
        raise InputError(
            f"the kernel {header.kernel!r} cannot be found again; give it with --kernel "
            f"FILE.py:function."
        )
    return found[0]
