"""Starting the workers of `run` and `check`: how many, where, and under which sanitiser."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from pathlib import Path
from unittest.mock import patch

import torch

from bitparity.conformance import suite
from bitparity.conformance.cli.arguments import SuiteOptions
from bitparity.conformance.cli.forking import forked_workers
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.settings import RunOptions, flag_of
from bitparity.conformance.engine.environment import SANITIZER
from bitparity.conformance.inputs.tensors import locate
from bitparity.conformance.plugin.isolation import ON_HOST
from bitparity.device.runtime.host import compiler_command, compiler_version
from bitparity.reference.base.errors import InputError, SetupError, one_of

# Each holds about 1 GB of host memory, and half as much on a GPU.
_MOST_WORKERS_UNASKED = 16
_GATEWAY = re.compile(r"([1-9][0-9]{0,2}\*)?(.+//)?(popen|(ssh|socket|vagrant_ssh)=.+)(//.+)?")
# None of the surrounding project's configuration, conftest files or plugins applies.
_ISOLATION = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}

_SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck", "address")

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


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _may_spread(options: RunOptions) -> bool:
    """Whether the user left the choice of a GPU open."""
    chosen = options.device or "auto" if options.specs else options.target
    return chosen in ("auto", "cuda")


def gpus_to_spread_over(options: RunOptions, kernels: Sequence[Kernel]) -> int:
    """1 if the workers stay on the GPUs that the kernels name."""
    on_gpus = {kernel.device for kernel in kernels if kernel.device.startswith("cuda")}
    return torch.cuda.device_count() if _may_spread(options) and on_gpus == {"cuda:0"} else 1


def pytest_arguments(options: SuiteOptions) -> list[str]:
    """No argument is a path of this machine on its own, which xdist would want to copy."""
    if options.tensors is not None and not options.gateways:
        options = replace(options, tensors=str(locate(options.tensors)))
    arguments = [
        *("--pyargs", f"{suite.__name__}.test_kernels"),
        *(f"--config-file={os.devnull}", "--noconftest", "--import-mode=importlib"),
        # A root outside the package gives an item the same node id on every machine.
        f"--rootdir={os.path.dirname(os.devnull)}",
        *("-p", "xdist.plugin", "-p", "bitparity.conformance.plugin", "-p", "no:cacheprovider"),
        *("-p", "no:faulthandler", "-p", "no:warnings", "-p", "no:logging", "-p", "no:tmpdir"),
        # Its last act is to collect garbage five times over.
        *("-p", "no:unraisableexception"),
        *("-qq", "--tb=short", "--assert=plain"),
        *("--dist=worksteal", "--max-worker-restart=1000000"),
        *([f"-k={options.expression}"] if options.pattern else []),
    ]
    for each in fields(RunOptions):
        given = getattr(options, each.name)
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                arguments.append(f"{flag_of(each, '--parity-')}={value}")
    return arguments


@contextmanager
def remote_workers(options: SuiteOptions) -> Iterator[list[str]]:
    """The pytest arguments that start workers through xdist's gateways."""
    if not options.gateways:
        raise InputError("--px only carries workers; add --tx 'N*popen//via=ID'.")
    if options.workers or options.sanitize:
        raise InputError("--tx goes with neither -n nor --sanitize; write N*SPEC for N workers.")
    for spec in (*options.gateways, *options.proxies):
        if not _GATEWAY.fullmatch(spec):
            raise InputError(
                f"{spec!r} is no gateway of xdist's; write one like '4*ssh=HOST//python=PATH'."
            )

    def isolated(spec: str) -> str:
        settings = {"OMP_NUM_THREADS": "1", **_ISOLATION}.items()
        return spec + "".join(f"//env:{k}={v}" for k, v in settings if f"env:{k}=" not in spec)

    with patch.dict(os.environ, _ISOLATION):
        yield [
            *(f"--px={spec}" for spec in options.proxies),
            *(f"--tx={isolated(spec)}" for spec in options.gateways),
            *(["--parity-spread"] if _may_spread(options) else []),
        ]


@contextmanager
def local_workers(options: SuiteOptions, kernels: Sequence[Kernel]) -> Iterator[list[str]]:
    """The pytest arguments that start workers on this machine."""
    cores, gpus = _usable_cores(), gpus_to_spread_over(options, kernels)
    # A user's few kernels get one worker on each GPU, since each worker imports them.
    useful = max(gpus, 1 if options.specs else _MOST_WORKERS_UNASKED)
    workers = options.workers or min(cores, useful)
    threads = None if "OMP_NUM_THREADS" in os.environ else max(cores // workers, 1)
    with (
        sanitized_workers(options.sanitize, kernels, workers) as arguments,
        patch.dict(os.environ, _ISOLATION | ({"OMP_NUM_THREADS": str(threads)} if threads else {})),
        nullcontext() if options.sanitize else forked_workers(threads),
    ):
        yield [*arguments, *(["--parity-spread"] if gpus > 1 else [])]


@contextmanager
def sanitized_workers(
    tool: str | None, kernels: Sequence[Kernel], workers: int
) -> Iterator[list[str]]:
    """The pytest arguments that start the workers, under `tool` if there is one."""
    if tool is None:
        yield [f"--numprocesses={workers}"]
        return
    one_of("sanitizer tool", tool, _SANITIZERS)
    with tempfile.TemporaryDirectory(prefix="bitparity-sanitizer-") as folder:
        start = _on_host(kernels) if tool == "address" else _on_gpu(tool, kernels, folder)
        launcher = Path(folder, "python")
        python = shlex.quote(sys.executable)
        launcher.write_text(f'#!/bin/sh\nexport {SANITIZER}={tool}\n{start} {python} "$@"\n')
        launcher.chmod(0o700)
        # Neither a graph capture nor a tensor of gigabytes goes with a sanitiser.
        skipped = ["--parity-skip=streams", "--parity-skip=large"]
        yield [f"--tx={workers}*popen//python={launcher}", *skipped]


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
    # If the whole context went with a faulty kernel, torch would abort as it frees a tensor.
    flags = ["--report-api-errors=no", "--destroy-on-device-error=kernel"]
    command = [program, f"--tool={tool}", *flags]
    _require_that_it_works(command)
    # Without torch's cache each tensor is an allocation of its own, whose bounds the tool knows.
    return (
        f"export PYTORCH_NO_CUDA_MEMORY_CACHING=1 "
        f"BITPARITY_SANITIZER_LOG={shlex.quote(folder)}/$$.log\n"
        f'exec {shlex.join(command)} --log-file "$BITPARITY_SANITIZER_LOG"'
    )


def _require_that_it_works(command: Sequence[str]) -> None:
    probe = "import torch; torch.zeros(1, device='cuda').item()"
    trial = [*command, "--error-exitcode=1", sys.executable, "-c", probe]
    done = subprocess.run(trial, capture_output=True, text=True, check=False)
    if done.returncode:
        said = " ".join((done.stdout + done.stderr).replace("=========", "").split())[:300]
        raise SetupError(
            f"compute-sanitizer does not work on this machine ({said}); run without --sanitize."
        )
