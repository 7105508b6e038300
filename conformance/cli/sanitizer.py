"""Running the workers under NVIDIA's compute-sanitizer, or on the host under g++'s sanitisers."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.engine.environment import SANITIZER
from bitparity.conformance.plugin.sanitizer_log import ON_HOST
from bitparity.device.runtime.host import compiler_command, compiler_version
from bitparity.reference.base.errors import InputError, SetupError, one_of

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck", "address")

_HOST_OPTIONS = (
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
    "-g1",
    # Otherwise a template's `__shared__` array is a weak symbol, and those get no guards.
    "-fwhole-program",
)
_ASAN_OPTIONS = (
    # Python never frees some memory, and a fiber's frames must stay on its own stack.
    "detect_leaks=0:detect_stack_use_after_return=0:allocator_may_return_null=1:"
    # Python's many allocations should stay cheap.
    "malloc_context_size=0:quarantine_size_mb=16"
)


@contextmanager
def sanitized_workers(
    tool: str | None, kernels: Sequence[Kernel], workers: int
) -> Iterator[list[str]]:
    """The pytest arguments that start the workers, under `tool` if there is one."""
    if tool is None:
        yield [f"--numprocesses={workers}"]
        return
    one_of("sanitizer tool", tool, TOOLS)
    with tempfile.TemporaryDirectory(prefix="bitparity-sanitizer-") as folder:
        start = _on_host(kernels) if tool == "address" else _on_gpu(tool, kernels, folder)
        launcher = Path(folder, "python")
        python = shlex.quote(sys.executable)
        launcher.write_text(f'#!/bin/sh\nexport {SANITIZER}={tool}\n{start} {python} "$@"\n')
        launcher.chmod(0o700)
        # Neither a graph capture nor a tensor of gigabytes goes with a sanitiser.
        yield [
            f"--tx={workers}*popen//python={launcher}",
            "--parity-skip=streams",
            "--parity-skip=large",
        ]


def _on_host(kernels: Sequence[Kernel]) -> str:
    if any(kernel.target != "host" for kernel in kernels):
        raise InputError(
            "sanitize is 'address', which watches only CUDA sources on the host target; give "
            "--target host, or a .cu file with --device cpu."
        )
    compiler = compiler_command()
    # The sanitiser has to be loaded first, and looks for the C++ library as it starts.
    libraries = [_library(compiler, name) for name in ("libasan.so", "libstdc++.so")]
    settings = {
        ON_HOST: "1",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": _ASAN_OPTIONS,
        "CXX": shlex.join(["env", "-u", "LD_PRELOAD", *compiler, *_HOST_OPTIONS]),
    }
    return f"exec env {shlex.join(f'{name}={value}' for name, value in settings.items())}"


def _library(compiler: Sequence[str], name: str) -> str:
    asked = [*compiler, f"-print-file-name={name}"]
    path = subprocess.run(asked, capture_output=True, text=True, check=False).stdout.strip()
    if "clang" in compiler_version() or not os.path.isabs(path):
        raise SetupError(
            f"sanitize is 'address', which needs g++ and its {name}, but the compiler is "
            f"{compiler_version()!r}; install them, and name g++ in CXX."
        )
    return path


def _on_gpu(tool: str, kernels: Sequence[Kernel], folder: str) -> str:
    if not any(kernel.device.startswith("cuda") for kernel in kernels):
        raise InputError(
            f"sanitize is {tool!r}, but no kernel runs on a GPU; give a cuda target or device, "
            f"or use 'address' on the host."
        )
    program = shutil.which("compute-sanitizer")
    if program is None:
        raise SetupError(
            f"sanitize is {tool!r}, but compute-sanitizer is not on PATH; it comes with the "
            f"CUDA toolkit."
        )
    command = [program, f"--tool={tool}", "--report-api-errors=no"]
    _require_that_it_works(command)
    # Without torch's cache each tensor is an allocation of its own, whose bounds the tool knows.
    return (
        f"export PYTORCH_NO_CUDA_MEMORY_CACHING=1 "
        f"BITPARITY_SANITIZER_LOG={shlex.quote(folder)}/$$.log\n"
        f'exec {shlex.join(command)} --log-file "$BITPARITY_SANITIZER_LOG"'
    )


def _require_that_it_works(command: Sequence[str]) -> None:
    probe = "import torch; torch.zeros(1, device='cuda').item()"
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
