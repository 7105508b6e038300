"""Compiling for a GPU with NVRTC, which needs neither a toolkit nor a GPU."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any

from bitparity.device import foreign
from bitparity.device.cache import cached_build
from bitparity.device.program import CompileError, Program
from bitparity.reference.errors import SetupError

# No fast math, and no contraction beyond the explicit __fmaf_rn.
_OPTIONS: dict[str, Any] = {
    "std": "c++17",
    "fma": False,
    "ftz": False,
    "prec_div": True,
    "prec_sqrt": True,
}


@dataclass(frozen=True)
class Compiled:
    code: bytes
    symbols: dict[str, str]


@cache
def nvrtc_version() -> str:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise SetupError(
            f"NVRTC cannot be loaded ({error}); on Linux, pip install cuda-core cuda-bindings "
            "'cuda-toolkit[nvrtc]', or use target 'host'."
        ) from None
    return f"NVRTC {major}.{minor}"


def compile_for(program: Program, architecture: str) -> Compiled:
    """The program as a cubin for an architecture such as "sm_90a"."""

    source = foreign.for_gpu(program.source()) if program.foreign else program.source()

    def build() -> bytes:
        from cuda import core

        folders = [str(program.path.parent), *(foreign.gpu_folders() if program.foreign else ())]
        options = core.ProgramOptions(arch=architecture, include_path=folders, **_OPTIONS)
        unit = core.Program(source, "c++", options)
        try:
            built = unit.compile("cubin", name_expressions=program.entries)
        except Exception as error:
            message = f"{program.path.name} does not compile for {architecture}:\n{error}"
            raise CompileError(message) from None
        symbols = {name: mangled.decode() for name, mangled in built.symbol_mapping.items()}
        return json.dumps(symbols).encode() + b"\n" + bytes(built.code)

    key = [*program.fingerprint(), source, repr(_OPTIONS), nvrtc_version(), architecture]
    symbols, _, code = cached_build(key, build)[1].partition(b"\n")
    return Compiled(code, json.loads(symbols))
