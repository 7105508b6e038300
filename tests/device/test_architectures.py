"""Every kernel compiles for every architecture, and uses the conversions that the chip has."""

import re
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from cuda.bindings import nvrtc

from bitparity.conformance.adapters import raw_cuda
from bitparity.conformance.adapters.in_tree import in_tree_kernels
from bitparity.conformance.adapters.raw_cuda import kernels_in_file
from bitparity.conformance.calling.examination import Examination
from bitparity.conformance.core.settings import Settings
from bitparity.device.runtime import launching
from bitparity.device.runtime.launching import launch
from bitparity.device.runtime.nvrtc import compile_for
from bitparity.device.runtime.program import KERNEL_FOLDER, Program
from bitparity.device.runtime.targets import get_target

ARCHITECTURES = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"]
FP8, MX = ARCHITECTURES[1:], ARCHITECTURES[3:]
# With no conversion instructions and with all. The others build a part of each file's variants.
EXTREMES = ["sm_80", "sm_100a"]
# An instance of each such kernel that `launches_of` has seen.
STARTING_EARLY = {}


def launches_of(kernel):
    """The programs that one call would launch, each cut down to the entry that it uses."""
    launched = []
    examination = Examination(kernel, Settings())
    plan = list(examination.plans())[-1 if "float64" not in kernel.dtypes else 0]
    inputs = examination.plain(plan).inputs

    def note(program, entry, *_, starts_early=False, **__):
        launched.append(replace(program, entries=(entry,)))
        if starts_early:
            STARTING_EARLY.setdefault((program.path, entry.partition("<")[0]), launched[-1])

    with (
        mock.patch.object(launching, "launch", note),
        mock.patch.object(raw_cuda, "launch_program", note),
    ):
        examination.caller.plainly(inputs)
    return launched


def ptx_of(program, architecture):
    """Straight from NVRTC, since `compile_for` keeps only the cubin."""
    _, unit = nvrtc.nvrtcCreateProgram(program.source().encode(), b"unit.cu", 0, [], [])
    nvrtc.nvrtcAddNameExpression(unit, program.entries[0].encode())
    options = [f"-arch={architecture}", "-std=c++17", f"-I{program.path.parent}"]
    (status,) = nvrtc.nvrtcCompileProgram(unit, len(options), [each.encode() for each in options])
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    ptx = b" " * nvrtc.nvrtcGetPTXSize(unit)[1]
    nvrtc.nvrtcGetPTX(unit, ptx)
    return ptx.decode()


@cache
def launches_by_contract():
    return {
        kernel.contract.id: launches_of(kernel)
        for kernel in in_tree_kernels(get_target("host"), thorough=False)
        if not kernel.unavailable
    }


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles(architecture):
    programs = {program for launched in launches_by_contract().values() for program in launched}
    # tests/tensor_cores compiles the two files that the host target cannot run in full.
    paths = {p for p in KERNEL_FOLDER.glob("*/*.cu") if p.stem not in ("fp8_wgmma", "probe")}
    assert {program.path for program in programs} == paths
    # One unit for each file, since starting NVRTC costs more than a kernel does.
    for path in paths:
        own = sorted((p for p in programs if p.path == path), key=lambda p: (p.entries, p.appendix))
        if architecture not in EXTREMES:
            own = own[ARCHITECTURES.index(architecture) % len(own) :: 4]
        unit = replace(
            own[0],
            entries=tuple(p.entries[0].replace("Chosen", f"Chosen{i}") for i, p in enumerate(own)),
            appendix="".join(p.appendix.replace("Chosen", f"Chosen{i}") for i, p in enumerate(own)),
        )
        compiled = compile_for(unit, architecture)
        assert compiled.code.startswith(b"\x7fELF")
        assert set(compiled.symbols) == set(unit.entries)


@pytest.mark.slow
def test_a_kernel_that_starts_early_waits_before_it_touches_memory():
    launches_by_contract()
    assert STARTING_EARLY
    for program in STARTING_EARLY.values():
        before, wait, after = ptx_of(program, "sm_90a").partition("griddepcontrol.wait")
        assert wait, program.entries
        assert not re.search(r"\b(ld|st|atom|red)(\.volatile)?\.global", before), program.entries
        # The assembler may move such a load ahead of the wait. Tables of levels never change.
        assert "ld.global.nc" not in after or "table" in program.appendix, program.entries


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize(
    ("contract", "instruction", "architectures"),
    [
        ("cast/e4m3fn", "cvt.rn.satfinite.e4m3x2.f32", FP8),
        ("cast/e5m2", "cvt.rn.satfinite.e5m2x2.f32", FP8),
        ("cast/e2m1", "cvt.rn.satfinite.e2m1x2.f32", MX),
        ("cast/e2m3", "cvt.rn.satfinite.e2m3x2.f32", MX),
        ("cast/e3m2", "cvt.rn.satfinite.e3m2x2.f32", MX),
        ("cast/e8m0+overflow-saturate+rounding-up", "cvt.rp.satfinite.ue8m0x2.f32", MX),
        ("cast/bf16", "cvt.rn.bf16x2.f32", ARCHITECTURES),
        ("cast/fp16", "cvt.rn.f16x2.f32", ARCHITECTURES),
        ("decode/e4m3fn", "cvt.rn.f16x2.e4m3x2", FP8),
        ("decode/e2m1", "cvt.rn.f16x2.e2m1x2", MX),
        ("fused/cast", "cvt.rn.satfinite.e4m3x2.f32", FP8),
        ("quantize/mxfp4.floor", "cvt.rn.satfinite.e2m1x2.f32", MX),
        ("quantize/nvfp4.trtllm", "rcp.approx.ftz.f32", ARCHITECTURES),
    ],
)
def test_hardware_conversions_are_used_where_they_exist(contract, instruction, architectures):
    (program,) = launches_by_contract()[contract]
    ptx = {architecture: ptx_of(program, architecture) for architecture in ARCHITECTURES}
    assert [
        architecture for architecture, text in ptx.items() if instruction in text
    ] == architectures
    assert not re.search(r"\.ftz|div\.(approx|full)", ptx["sm_90a"].replace("rcp.approx.ftz", ""))


@pytest.mark.parametrize("architecture", ["sm_80", "sm_100a"])
def test_a_users_kernel_compiles_with_cudas_headers(architecture):
    (kernel,) = kernels_in_file(
        Path(__file__).parents[2] / "examples/cuda_mxfp8.cu", "", None, {"device": "cpu"}
    )
    (program,) = launches_of(kernel)
    assert compile_for(program, architecture).code.startswith(b"\x7fELF")


def test_a_header_near_the_current_folder_is_not_taken_for_a_kernels_own(tmp_path, monkeypatch):
    for name, text in {
        "kernels/cast/k.cu": '#include "../common/h.cuh"\n__global__ void k(int* y) { *y = ONE; }',
        "kernels/common/h.cuh": "#define ONE 1",
        "common/h.cuh": "#error another header",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path / "kernels")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("BITPARITY_CACHE_DIR", str(tmp_path / "cache"))
    program, y = Program(tmp_path / "kernels/cast/k.cu", ("k",)), torch.zeros(1, dtype=torch.int32)
    assert compile_for(program, "sm_90a").symbols
    launch(program, "k", 1, [y], block=1)
    assert y.item() == 1
