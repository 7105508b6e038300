"""`bitparity replay`: a saved failure, run again."""

import contextlib
import shlex
from pathlib import Path

from bitparity.conformance.adapters.in_tree import in_tree_kernel
from bitparity.conformance.adapters.libraries.discovery import library_kernels
from bitparity.conformance.adapters.loading import load_kernels
from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.calling.modes import CALL_MODES
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.plan import Case, Inputs
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine import origins, saved
from bitparity.conformance.engine.run import run_check
from bitparity.device.runtime.targets import get_target
from bitparity.reference.base.errors import InputError, one_of
from bitparity.reports.views.text import counts_sentence, describe, printable, title

# A race does not show on every call.
_CALLS = 20


def replay(path: Path, spec: str | None, device: str | None) -> int:
    header, inputs = saved.load(path)
    folder, origin = (Path(), spec) if spec else _trusted_origin(header, path)
    with contextlib.chdir(folder):
        kernel = _kernel(header, origin, device or header.device)
        require_setup(kernel)
        signature = kernel.contract.signature
        # These are not the arguments' names where a contract packs or joins its inputs.
        needed = [port.name for port in signature.logical]
        if not set(needed) <= inputs.keys():
            raise InputError(
                f"{path} holds {', '.join(inputs) or 'nothing'}, but {header.contract} takes "
                f"{', '.join(needed)}."
            )
        if any(port.indexes for port in signature.logical):
            # A stored index may lie past the end of what it indexes, and then wraps around.
            inputs = signature.cropped(inputs, 0, slice(None))
        return _call_again(kernel, header, inputs)


def _call_again(kernel: Kernel, header: saved.Header, inputs: Inputs) -> int:
    mode = CALL_MODES[one_of("manner", header.manner, CALL_MODES)]

    def call(examination: Examination) -> None:
        for _ in range(_CALLS if mode.shrinks else 1):
            if not examination.failing:
                examination.run(Case(header.case, inputs), mode)

    result = run_check(kernel, header.check, Settings(), procedure=call).result
    if result.status == "pass":
        print(printable(f"It passes now: {title(result)}. {counts_sentence(result)}"))
        return 0
    print(describe(result))
    return 1


def _trusted_origin(header: saved.Header, path: Path) -> tuple[Path, str]:
    if not header.origin or origins.is_installed(header.origin):
        return Path(), header.origin
    if found := origins.recall(header.origin, path):
        return found
    raise InputError(
        f"{path} names a kernel that you have not checked here, so it is not loaded unasked; if "
        f"you trust that code, add --kernel {shlex.quote(header.origin)}, or name your own copy."
    )


def _kernel(header: saved.Header, origin: str, device: str) -> Kernel:
    kind, _, detail = origin.partition(":")
    found: list[Kernel] = []
    if kind == "in-tree":
        target = get_target("host" if device == "cpu" else device)
        sources = Path(detail).absolute() if detail else None
        found += filter(None, [in_tree_kernel(header.contract, header.options, target, sources)])
    elif kind == "library":
        claim = header.kernel, header.contract, header.options
        found += (
            k
            for k in library_kernels(detail, device)
            if (k.name, k.contract.name, k.contract.options.changed()) == claim
        )
    elif origin:
        print(printable(f"Loading {origin}"), flush=True)
        keywords = {**header.options, **header.declarations, "skip": [], "device": device}
        # A launch line is compiled, so it is never taken from the file.
        keywords.pop("launch", None)
        found += load_kernels(origin, header.contract, keywords)
    if not found:
        raise InputError(
            f"the kernel {header.kernel!r} cannot be found again; give it with --kernel "
            f"FILE.py:function."
        )
    return next((kernel for kernel in found if kernel.name == header.kernel), found[0])
