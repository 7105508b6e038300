"""`bitparity bench` and `bitparity probe`: choosing what to measure, and printing and saving it."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pydantic
import safetensors.torch
import torch

from bitparity.conformance.adapters.selection import selected_kernels
from bitparity.conformance.calling.caller import require_setup
from bitparity.conformance.core.settings import RunOptions
from bitparity.conformance.tools.bench.job import CHECKED_ROWS, Job, Workbench
from bitparity.conformance.tools.bench.measuring import Measurement, copy_bytes_per_second, measure
from bitparity.conformance.tools.bench.table import in_tree_jobs, jobs_for, kernel_of, name_of
from bitparity.conformance.tools.bench.twins import Libraries
from bitparity.conformance.tools.probe import recording
from bitparity.conformance.tools.probe.findings import findings_of
from bitparity.device.ops.single_instructions import instructions_of
from bitparity.device.runtime.gpu import architecture_of
from bitparity.device.runtime.targets import get_target
from bitparity.reference.base.errors import InputError, SetupError, whole_number
from bitparity.reports.model.local_paths import portable_text
from bitparity.reports.views.text import printable
from bitparity.reports.views.writing import (
    holding,
    prepare_folder,
    require_replaceable,
    write_files,
)

_DEFAULT_SIZES = {"cuda": 16384, "cpu": 256}
_LARGEST_SIZE = 32768
_TIMES, _RESULTS = "bench.json", "results.safetensors"

_OF_THE_HOST = "These are the host target's twins of mma.sync. They say nothing about a GPU."


class Benchmark(pydantic.BaseModel):
    version: int = 1
    machine: dict[str, str]
    size: int
    copy_bytes_per_second: float
    measurements: list[Measurement] = []


def run_bench(
    options: RunOptions,
    pattern: str | None,
    size: int | None,
    with_peers: bool,
    out: Path | None,
    against: Sequence[str] = (),
) -> int:
    target = get_target(options.target)
    size = _DEFAULT_SIZES[target.device.type] if size is None else size
    if whole_number("size", size, CHECKED_ROWS, _LARGEST_SIZE) % CHECKED_ROWS:
        raise InputError(f"size is {size}; give a multiple of {CHECKED_ROWS}.")
    bench = Workbench(target, size)
    if against and not with_peers:
        raise InputError("--against chooses peers, and --no-peers leaves them out; drop one.")
    libraries = Libraries(str(target.device), against) if with_peers else None
    jobs = _chosen_jobs(options, bench, pattern)
    if libraries and against:
        jobs = _with_twins(jobs, bench, libraries)
    on_device = torch.cuda.device(target.device) if target.device.type == "cuda" else nullcontext()
    with holding(out, _TIMES, _RESULTS) if out else nullcontext(), on_device:
        if out:
            prepare_folder(out)
        try:
            record, results = _run_jobs(jobs, bench, libraries)
        except torch.OutOfMemoryError:
            raise SetupError(
                f"the GPU ran out of memory at size {size}; give a smaller --size."
            ) from None
        if out:
            _save(record, results, out)
    found = record.measurements
    return int(any(each.failure for each in found) or not any(each.kernel for each in found))


def _save(record: Benchmark, results: dict[str, torch.Tensor], out: Path) -> None:
    for each in record.measurements:
        each.failure = each.failure and portable_text(each.failure)
        each.peers_left_out = {
            name: portable_text(why) for name, why in each.peers_left_out.items()
        }
    times = record.model_dump_json(indent=1).encode()
    write_files({out / _RESULTS: safetensors.torch.save(results), out / _TIMES: times})


def _chosen_jobs(options: RunOptions, bench: Workbench, pattern: str | None) -> list[Job]:
    if options.specs:
        kernels = selected_kernels(replace(options, device=str(bench.target.device)))
        for kernel in kernels:
            if kernel.framework == "jax":
                raise InputError(f"{kernel.name} runs on JAX's own streams, which are not timed.")
            require_setup(kernel)
        jobs = [job for kernel in kernels for job in jobs_for(kernel, bench)]
    elif options.contract or options.keywords:
        raise InputError("--contract and --set describe a kernel; name one, or choose with -k.")
    else:
        jobs = in_tree_jobs(bench)
    parts = (pattern or "").split(" or ")
    chosen = [job for job in jobs if any(map(name_of(job).__contains__, parts))]
    if not chosen:
        names = "".join(f"\n  {name_of(job)}" for job in jobs)
        raise InputError(f"-k is {pattern!r}, which is in no job's name. The jobs are:{names}")
    return chosen


def _with_twins(jobs: list[Job], bench: Workbench, libraries: Libraries) -> list[Job]:
    kernels = (kernel_of(job, bench) for job in jobs)
    kept = [job for job, k in zip(jobs, kernels, strict=True) if k and libraries.claims_like(k)]
    if not kept:
        names = ", ".join(libraries.chosen)
        raise InputError(f"none of these jobs has a twin in {names}; drop --against.")
    return kept


def _run_jobs(
    jobs: list[Job], bench: Workbench, libraries: Libraries | None
) -> tuple[Benchmark, dict[str, torch.Tensor]]:
    machine = bench.target.describe() | {"torch": f"torch {torch.__version__}"}
    copy_speed = copy_bytes_per_second(bench)
    record = Benchmark(machine=machine, size=bench.size, copy_bytes_per_second=copy_speed)
    print(", ".join(machine.values()))
    if bench.target.device.type == "cpu":
        print(bench.target.caveat())
    print(f"Device copy of bfloat16 [{bench.size}, {bench.size}]: {copy_speed / 1e9:.0f} GB/s\n")
    results: dict[str, torch.Tensor] = {}
    for job in jobs:
        name, kernel = name_of(job), kernel_of(job, bench)
        assert kernel is not None
        found, compared = measure(name, job, kernel, libraries)
        record.measurements.append(found)
        results |= {f"{name}: {who}": result.cpu() for who, result in compared.items()}
        print(printable("\n".join(_lines(found, copy_speed))), flush=True)
        _free_graphs(bench.target.device)
        if libraries and job.peers and not libraries.chosen:
            # Peers that share a function would run into torch.compile's limit of variants.
            torch.compiler.reset()
    if libraries and libraries.missing:
        names = ", ".join(libraries.missing)
        print(printable(f"\nNo peers from {names}. `bitparity run --library NAME` says why."))
    return record, results


def _free_graphs(device: torch.device) -> None:
    """torch keeps a dead graph's memory, and cannot take it back while it captures another."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        if torch.cuda.memory_reserved(device) > total // 16:
            torch.cuda.empty_cache()


def _lines(found: Measurement, copy_speed: float) -> list[str]:
    if found.kernel is None:
        return [f"{found.job}: not timed", found.failure or f"  {found.skipped}"]
    seconds = found.kernel.milliseconds / 1e3
    speed = (
        f"{found.operations / seconds / 1e12:.4g} TFLOP/s"
        if found.operations
        else f"{found.bytes_moved / seconds / copy_speed:.1%} of copy speed"
    )
    lines = [f"{found.job}: {found.checked_elements:,} elements checked"]
    for timing in (found.kernel, *found.peers):
        is_peer = timing is not found.kernel
        ratio = timing.milliseconds / found.kernel.milliseconds
        remarks = [f"{found.kernel.name} runs at {ratio:.2f}x" if is_peer else speed]
        if timing.error is not None:
            remarks.append(f"error {timing.error:.2e}")
        if is_peer and timing.share_equal_to_kernel is not None:
            # Rounded down, so that 100% means all.
            remarks.append(f"{int(timing.share_equal_to_kernel * 1e4) / 100:g}% of outputs equal")
        lines.append(f"  {timing.milliseconds * 1e3:10.2f} us  {timing.name}: {', '.join(remarks)}")
    return lines + [f"  {name} is left out: {why}" for name, why in found.peers_left_out.items()]


def run_probe(target_name: str, out: Path, replay: Path | None) -> int:
    if replay is None:
        recorded = _record(target_name, out)
        findings = findings_of(recorded)
    else:
        with recording.opened(replay) as recorded:
            findings = findings_of(recorded)
    header = recorded.header
    lines = [*filter(None, [", ".join(header.machine.values()), header.caveat]), ""]
    width = max(len(finding.instruction) for finding in findings)
    for finding in findings:
        for number, line in enumerate(finding.lines):
            lines.append(f"{'' if number else finding.instruction:{width}}  {line}")
    unknown = [finding.instruction for finding in findings if not finding.is_known]
    lines += ["", f"Not as known: {', '.join(unknown)}." if unknown else "All is as known."]
    if replay is None:
        lines.append(f"The vectors are in {out}, which `bitparity probe --replay` reads.")
    print(printable("\n".join(lines)))
    return int(bool(unknown))


def _record(target_name: str, out: Path) -> recording.Recording:
    target = get_target(target_name)
    machine, architecture = target.describe(), architecture_of(target.device)
    if not (instructions := instructions_of(architecture)):
        raise SetupError(f"the GPU is {architecture}, and the probe's instructions need sm_80.")
    if out.is_dir():
        raise InputError(f"out is {str(out)!r}, which is a folder; name a file, such as probe.npz.")
    require_replaceable([out])
    prepare_folder(out.parent)
    caveat = _OF_THE_HOST if architecture == "host" else ""
    recorded = recording.record(recording.TargetChip(target), instructions, machine, caveat)
    write_files({out: recording.dump(recorded)})
    return recorded
