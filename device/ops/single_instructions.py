"""Running one instruction at a time, for `bitparity probe`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitparity.device.codegen.declarations import format_type
from bitparity.device.runtime.gpu import architecture_of
from bitparity.device.runtime.launching import blocks_for, launch
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.reference.formats.table import get_format

# What one matrix instruction takes of each row.
ROW_BYTES = 32

_EVERY_GPU, _SINCE_ADA, _SINCE_BLACKWELL = range(80, 1000), range(89, 1000), range(100, 1000)
_ONLY_HOPPER = range(90, 91)


@dataclass(frozen=True)
class Instruction:
    """`subject` is the operands' format, the format converted to, or the function approximated."""

    name: str
    kind: str
    subject: str
    entry: str
    architectures: range
    threads: int = 256


def _matrix(family: str, format: str, architectures: range, threads: int) -> Instruction:
    entry = f"probe_{family.replace('.', '_')}<{format_type(get_format(format))}>"
    name = f"{family} {'tf32' if format == 'fp32' else format}"
    return Instruction(name, "matrix", format, entry, architectures, threads)


def _conversion(name: str, format: str, wrapper: str, architectures: range) -> Instruction:
    return Instruction(name, "conversion", format, f"probe_scalar<{wrapper}>", architectures)


def _approximation(function: str) -> Instruction:
    entry = f"probe_scalar<probed_{function}>"
    return Instruction(f"{function}.approx", "approximation", function, entry, _EVERY_GPU)


_WIDE, _FP8 = ("fp16", "bf16", "fp32"), ("e4m3fn", "e5m2")
_INSTRUCTIONS = (
    *(_matrix("mma.sync", format, _EVERY_GPU, 32) for format in _WIDE),
    *(_matrix("mma.sync", format, _SINCE_ADA, 32) for format in _FP8),
    *(_matrix("wgmma", format, _ONLY_HOPPER, 128) for format in (*_WIDE, *_FP8)),
    _conversion("cvt.rn.f16x2", "fp16", "cvt_to_fp16x2", _EVERY_GPU),
    _conversion("cvt.rn.bf16x2", "bf16", "cvt_to_bf16x2", _EVERY_GPU),
    _conversion("cvt.rn.satfinite.e4m3x2", "e4m3fn", "cvt_to_e4m3x2", _SINCE_ADA),
    _conversion("cvt.rn.satfinite.e5m2x2", "e5m2", "cvt_to_e5m2x2", _SINCE_ADA),
    *(
        _conversion(f"cvt.rn.satfinite.{format}x2", format, f"cvt_to_{format}x2", _SINCE_BLACKWELL)
        for format in ("e2m1", "e2m3", "e3m2")
    ),
    _conversion("cvt.rp.satfinite.ue8m0x2", "e8m0", "cvt_up_to_e8m0x2", _SINCE_BLACKWELL),
    _conversion("cvt.rz.satfinite.ue8m0x2", "e8m0", "cvt_down_to_e8m0x2", _SINCE_BLACKWELL),
    *map(_approximation, ("rcp", "sqrt", "rsqrt", "ex2", "lg2", "tanh")),
)
_WITH_TWINS = ("mma.sync fp16", "mma.sync bf16")


def instructions_of(architecture: str) -> tuple[Instruction, ...]:
    """Those of an architecture such as "sm_90a", or of "host"."""
    if architecture == "host":
        return tuple(each for each in _INSTRUCTIONS if each.name in _WITH_TWINS)
    number = int(architecture.removeprefix("sm_").removesuffix("a"))
    return tuple(each for each in _INSTRUCTIONS if number in each.architectures)


def program_for(architecture: str) -> Program:
    entries = tuple(each.entry for each in instructions_of(architecture))
    return Program(KERNEL_FOLDER / "gemm/probe.cu", entries)


def run_matrix(instruction: Instruction, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """c + a @ b.T, each element by one instruction. All three are dense."""
    d = torch.empty_like(c)
    program = program_for(architecture_of(c.device))
    launch(program, instruction.entry, c.shape, [a, b, c, d], block=instruction.threads)
    return d


def run_scalar(instruction: Instruction, x: Tensor) -> Tensor:
    """The bits of the result for each element of a float32 vector, as int32."""
    y = torch.empty_like(x, dtype=torch.int32)
    program = program_for(architecture_of(x.device))
    launch(program, instruction.entry, blocks_for(len(x)), [x, y, len(x)])
    return y
