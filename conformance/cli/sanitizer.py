"""Running the workers under NVIDIA's compute-sanitizer."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bitparity.conformance.kernel import Kernel
from bitparity.reference.errors import InputError, SetupError, one_of

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")


@contextmanager
def sanitized_workers(
    tool: str | None, kernels: Sequence[Kernel], workers: int
) -> Iterator[list[str]]:
    """The pytest arguments that start the workers, under `tool` if there is one."""
    if tool is None:
        yield [f"--numprocesses={workers}"]
        return
    one_of("sanitizer tool", tool, TOOLS)
    if not any(kernel.device.startswith("cuda") for kernel in kernels):
        raise InputError(
            f"sanitize is {tool!r}, but no kernel runs on a GPU; give a cuda target or device."
        )
    program = shutil.which("compute-sanitizer")
    if program is None:
        raise SetupError(
            f"sanitize is {tool!r}, but compute-sanitizer is not on PATH; it comes with the "
            f"CUDA toolkit."
        )
    with tempfile.TemporaryDirectory(prefix="bitparity-sanitizer-") as folder:
        command = [program, f"--tool={tool}", "--report-api-errors=no"]
        _require_that_it_works(command)
        # Without torch's cache each tensor is an allocation of its own, whose bounds the tool
        # knows.
        launcher = Path(folder, "python")
        launcher.write_text(
            "#!/bin/sh\n"
            f"export PYTORCH_NO_CUDA_MEMORY_CACHING=1 "
            f"BITPARITY_SANITIZER_LOG={shlex.quote(folder)}/$$.log\n"
            f'exec {shlex.join(command)} --log-file "$BITPARITY_SANITIZER_LOG" '
            f'{shlex.quote(sys.executable)} "$@"\n'
        )
        launcher.chmod(0o700)
        # Neither a graph capture nor a tensor of gigabytes goes with that.
        yield [
            f"--tx={workers}*popen//python={launcher}",
            "--parity-skip=streams",
            "--parity-skip=large",
        ]


def _require_that_it_works(command: Sequence[str]) -> None:
    probe = (
        "from cuda.bindings import driver as d; d.cuInit(0); "
        "d.cuCtxSetCurrent(d.cuDevicePrimaryCtxRetain(0)[1]); exit(int(d.cuMemAlloc(8)[0]))"
    )
    done = subprocess.run(
        [*command, "--error-exitcode=1", sys.executable, "-c", probe],
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        said = " ".join((done.stdout + done.stderr).replace("=========", "").split())[:300]
        raise SetupError(
            f"compute-sanitizer does not work on this machine ({said}); run without --sanitize."
        )
