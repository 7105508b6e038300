"""The host target: the same `.cu` files, built by the system C++ compiler and run on fibers."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from bitparity.device.runtime import foreign
from bitparity.device.runtime.cache import cached_build
from bitparity.device.runtime.program import CompileError, Program
from bitparity.reference.base.errors import SetupError

_SHIM_FOLDER = Path(__file__).parents[1] / "shim"
_OPTIONS = (
    *("-std=c++17", "-O1", "-shared", "-fPIC", "-pipe", "-w"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fno-exceptions"),
    # A fortified longjmp refuses to change stacks.
    "-U_FORTIFY_SOURCE",
)
_SCHEDULER_IN_USE = threading.Lock()


def compiler_command() -> tuple[str, ...]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    if chosen:
        if shutil.which(chosen[0]) is None:
            raise SetupError(f"CXX is {os.environ['CXX']!r}, which is no program; set it to g++.")
        return tuple(chosen)
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return (name,)
    raise SetupError(
        "target 'host' needs a C++17 compiler, and none of c++, g++ and clang++ is on PATH; "
        "install one (apt install g++) or name it in CXX."
    )


def compiler_version() -> str:
    return _version_of(compiler_command())


@cache
def _version_of(command: tuple[str, ...]) -> str:
    done = subprocess.run([*command, "--version"], capture_output=True, text=True, check=False)
    if done.returncode or not done.stdout:
        raise SetupError(f"`{shlex.join(command)} --version` failed; set CXX to a C++17 compiler.")
    return done.stdout.splitlines()[0]


def launch(
    program: Program,
    entry: str,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: Sequence[np.generic],
    shared_bytes: int,
) -> None:
    body = getattr(_module(program), f"entry_{program.entries.index(entry)}")
    slots = [ctypes.create_string_buffer(argument.tobytes() + bytes(8)) for argument in arguments]
    pointers = (ctypes.c_void_p * len(slots))(*map(ctypes.addressof, slots))
    sizes = (ctypes.c_uint * 6)(*grid, *block)
    with _SCHEDULER_IN_USE:
        problem = _scheduler().run_grid(body, pointers, sizes, ctypes.c_size_t(shared_bytes))
    if problem:
        raise RuntimeError(
            f"{entry} with grid {tuple(grid)}, block {tuple(block)}: {problem.decode()}"
        )


@cache
def _scheduler() -> ctypes.CDLL:
    program = Program(_SHIM_FOLDER / "scheduler.cpp", ())
    library = _load(program, program.source(), ())
    library.run_grid.restype = ctypes.c_char_p
    return library


@cache
def _module(program: Program) -> ctypes.CDLL:
    entries = (f"BITPARITY_ENTRY(entry_{i}, {name})\n" for i, name in enumerate(program.entries))
    source = f'#include "cuda_on_host.h"\n{program.source()}{"".join(entries)}'
    options: tuple[str, ...] = ()
    if program.foreign:
        source = foreign.for_host(source)
        options = tuple(f"-I{folder}" for folder in foreign.cuda_folders())
    # Hidden symbols keep two builds of one template from sharing their `__shared__` arrays.
    return _load(program, source, ("-fvisibility=hidden", *options))


def _load(program: Program, source: str, more_options: tuple[str, ...]) -> ctypes.CDLL:
    command = [*compiler_command(), *_OPTIONS, *more_options]

    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            home, module = program.path.parent.absolute(), Path(folder, "module.so")
            done = subprocess.run(
                [*command, f"-I{home}", f"-I{_SHIM_FOLDER}", "-x", "c++", "-", "-o", module],
                input=source,
                # Source on the standard input looks for "../common/" from the current folder.
                cwd=home,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                check=False,
            )
            if done.returncode:
                raise CompileError(f"{program.path.name} does not compile:\n{done.stderr}")
            return module.read_bytes()

    shim = Program(_SHIM_FOLDER / "cuda_on_host.h", ()).fingerprint()
    machine = [compiler_version(), platform.machine(), *platform.libc_ver()]
    path, _ = cached_build([*program.fingerprint(), source, *shim, *command, *machine], build)
    return ctypes.CDLL(str(path))
