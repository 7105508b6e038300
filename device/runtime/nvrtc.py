"""Compiling for a GPU with NVRTC, which needs neither a toolkit nor a GPU."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from bitparity.device.runtime import foreign
from bitparity.device.runtime.cache import cached_build
from bitparity.device.runtime.packages import cuda_module, missing_cuda
from bitparity.device.runtime.program import CompileError, Program

# No fast math, and no contraction beyond the explicit __fmaf_rn.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


@dataclass(frozen=True)
class Compiled:
    code: bytes
    symbols: dict[str, str]


def checked(function: Any, *arguments: object) -> list[Any]:
    """What a call of cuda.bindings returns after its status."""
    status, *returned = function(*arguments)
    if status.value:
        raise RuntimeError(f"{function.__name__} failed with {status.name}.")
    return list(returned)


@cache
def nvrtc_version() -> str:
    nvrtc = cuda_module("bindings.nvrtc")
    try:
        major, minor = checked(nvrtc.nvrtcVersion)
    except (RuntimeError, OSError) as error:
        raise missing_cuda("NVRTC cannot be loaded") from error
    return f"NVRTC {major}.{minor}"


def compile_for(program: Program, architecture: str) -> Compiled:
    """The program as a cubin for an architecture such as "sm_90a"."""
    source = foreign.for_gpu(program.source()) if program.foreign else program.source()

    def build() -> bytes:
        folders = [program.path.parent, *(foreign.gpu_folders() if program.foreign else ())]
        options = [f"-arch={architecture}", *_OPTIONS, *(f"-I{folder}" for folder in folders)]
        try:
            built = _compile(source, program, options)
        except CompileError as error:
            message = f"{program.path.name} does not compile for {architecture}:\n{error}"
            raise CompileError(message) from None
        return json.dumps(built.symbols).encode() + b"\n" + built.code

    key = [*program.fingerprint(), source, *_OPTIONS, nvrtc_version(), architecture]
    symbols, _, code = cached_build(key, build)[1].partition(b"\n")
    return Compiled(code, json.loads(symbols))


def _compile(source: str, program: Program, options: Sequence[str]) -> Compiled:
    nvrtc = cuda_module("bindings.nvrtc")
    # Includes are looked for beside this name first, and else would be in the current folder.
    name = bytes(program.path.absolute().with_name("unit.cu"))
    (unit,) = checked(nvrtc.nvrtcCreateProgram, source.encode(), name, 0, [], [])

    def read(get_size: Any, get: Any) -> bytes:
        buffer = bytearray(*checked(get_size, unit))
        checked(get, unit, buffer)
        return bytes(buffer)

    try:
        for entry in program.entries:
            checked(nvrtc.nvrtcAddNameExpression, unit, entry.encode())
        (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), [x.encode() for x in options])
        if status.value:
            log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError(log.rstrip(b"\0").decode(errors="replace") or status.name)
        symbols = {
            entry: checked(nvrtc.nvrtcGetLoweredName, unit, entry.encode())[0].decode()
            for entry in program.entries
        }
        return Compiled(read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), symbols)
    finally:
        nvrtc.nvrtcDestroyProgram(unit)
