"""The stored benchmark records in records/, from which docs/performance.md is written.

A script in this folder stores its figures with `save`. To store those of `bitparity bench --out`:

    python benchmarks/recording.py DIR/bench.json h100

Add `--twins` for a run of the command in TWINS_COMMAND.
"""

import argparse
import datetime
import json
import platform
import re
import shlex
import sys
from importlib.metadata import version
from pathlib import Path

import pydantic

FOLDER = Path(__file__).parent / "records"
# By row and then by column. A cell is a count, or one figure with its unit.
Rows = dict[str, dict[str, int | str]]
# Each table of kernels, and how the names of its jobs begin.
KERNEL_TABLES = {
    "fp8-gemm": ("gemm/fp8", "gemm/block_scaled"),
    "conversions": ("cast/", "decode/", "quantize/", "dequantize/"),
    "layouts": ("pack/", "unpack/"),
    "fused": ("fused/",),
    "cache-writes": ("cache/write",),
    "statistics": ("stats/",),
}
TWINS_COMMAND = (
    "bitparity bench -k 'quantize/ or fused/' "
    "--against vllm --against sglang --against transformer-engine"
)
# How the names of the weight-only GEMM's peers begin. Of several, the fastest counts.
_GEMM_PEERS = {
    "Marlin": "vllm.marlin_gemm",
    "Machete": "vllm.machete_mm",
    "torch's int4": "torch's int4",
    "cuBLAS": "torch.mm",
}
_SERVING_SHAPE = re.compile(r" (\d+)x7168$")


class Record(pydantic.BaseModel, extra="forbid"):
    """One table of figures from one run.

    `copied` marks figures that were typed in from a run's printed output. `note` says what else
    holds for that run alone, such as code that has changed since. The next run replaces both.
    """

    command: str
    hardware: str
    software: str
    date: datetime.date
    copied: bool = False
    note: str = ""
    rows: Rows

    def write(self, name: str) -> None:
        text = self.model_dump_json(indent=1, exclude_defaults=True)
        (FOLDER / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def load() -> dict[str, Record]:
    paths = sorted(FOLDER.glob("*.json"))
    return {path.stem: Record.model_validate_json(path.read_bytes()) for path in paths}


def save(name: str, rows: Rows, *, command: str = "", hardware: str = "", note: str = "") -> None:
    """Replaces the record `name`. The command and the processor default to this process's."""
    script = f"benchmarks/{Path(sys.argv[0]).name}"
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    Record(
        command=command or shlex.join(["python", script, *sys.argv[1:]]),
        hardware=hardware or next(iter(processor), platform.machine()),
        software=f"Python {platform.python_version()}, torch {version('torch')}",
        date=datetime.date.today(),
        note=note,
        rows=rows,
    ).write(name)
    print(f"Stored as {name}.json. Now run: python docs/write_performance.py > docs/performance.md")


def save_bench(path: Path, gpu: str) -> None:
    """Stores one record for each table of kernels of which the file has a timed job.

    Each replaces the whole of that table for the GPU, so do not give a run of only a few jobs.
    """
    bench = json.loads(path.read_bytes())
    copy_speed = bench["copy_bytes_per_second"]
    timed = [
        m for m in bench["measurements"] if m["kernel"] and not _SERVING_SHAPE.search(m["job"])
    ]
    command = f"bitparity bench --size {bench['size']}"
    if jobs := [each for each in timed if each["job"].startswith("gemm/weight_only")]:
        rows = dict(map(_weight_only_row, jobs))
        _of_bench(path, f"{command} -k weight_only", rows).write(f"weight-only-gemm-{gpu.lower()}")
    for table, prefixes in KERNEL_TABLES.items():
        if jobs := [each for each in timed if each["job"].startswith(prefixes)]:
            rows = {f"`{each['job']}`": _cells(each, copy_speed) for each in jobs}
            _of_bench(path, command, rows).write(f"{table}-{gpu.lower()}")


def save_twins(path: Path, gpu: str) -> None:
    """Stores each kernel's speed over that of its fastest twin, with a column for each shape."""
    bench = json.loads(path.read_bytes())
    ratios: Rows = {}
    libraries: dict[str, set[str]] = {}
    for job in (each for each in bench["measurements"] if each["kernel"] and each["peers"]):
        served = _SERVING_SHAPE.search(job["job"])
        row, fastest = f"`{_SERVING_SHAPE.sub('', job['job'])}`", job["peers"][0]
        shape = f"{served[1]} x 7168" if served else f"{bench['size']} x {bench['size']}"
        ratio = fastest["milliseconds"] / job["kernel"]["milliseconds"]
        ratios.setdefault(row, {})[shape] = f"{ratio:.2f}x"
        libraries.setdefault(row, set()).add(fastest["name"].partition(".")[0])
    rows: Rows = {
        row: dict(sorted(cells.items(), key=lambda cell: int(cell[0].split()[0])))
        | {"Fastest twins": ", ".join(sorted(libraries[row]))}
        for row, cells in sorted(ratios.items())
    }
    _of_bench(path, TWINS_COMMAND, rows).write(f"twins-{gpu.lower()}")


def _of_bench(path: Path, command: str, rows: Rows) -> Record:
    bench = json.loads(path.read_bytes())
    machine = bench["machine"]
    return Record(
        command=command,
        hardware=machine.get("gpu") or machine["processor"],
        software=f"{machine['torch']}, {machine['compiler']}",
        date=datetime.date.fromtimestamp(path.stat().st_mtime),
        note=f"A device copy ran at {bench['copy_bytes_per_second'] / 1e9:.0f} GB/s.",
        rows=rows,
    )


def _weight_only_row(job: dict) -> tuple[str, dict[str, int | str]]:
    contract, shape = job["job"].split()
    rows, columns, depth = shape.split("x")
    weights = "int8" if "int8" in contract else "int4"
    if group := re.search(r"group-(\d+)", contract):
        weights += f" in groups of {group[1]}"
    ours = job["kernel"]["milliseconds"]
    cells: dict[str, int | str] = {"Time": f"{1e3 * ours:.1f} µs"}
    for heading, prefix in _GEMM_PEERS.items():
        if times := [p["milliseconds"] for p in job["peers"] if p["name"].startswith(prefix)]:
            cells[f"Against {heading}"] = f"{min(times) / ours:.2f}x"
    return f"{weights}, K = {depth}, N = {columns}, M = {rows}", cells


def _cells(job: dict, copy_speed: float) -> dict[str, int | str]:
    seconds = job["kernel"]["milliseconds"] / 1e3
    cells: dict[str, int | str] = {"Time": f"{1e6 * seconds:.1f} µs"}
    if job["operations"]:
        cells["TFLOP/s"] = f"{job['operations'] / seconds / 1e12:.0f}"
    else:
        cells["Share of copy speed"] = f"{job['bytes_moved'] / seconds / copy_speed:.0%}"
    for fastest in job["peers"][:1]:
        ratio = fastest["milliseconds"] / job["kernel"]["milliseconds"]
        cells["Against its peer"] = f"{ratio:.2f}x {fastest['name']}"
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="a bench.json")
    parser.add_argument("gpu", help="the GPU's short name, which heads its columns")
    parser.add_argument("--twins", action="store_true", help="store the table of twins instead")
    given = parser.parse_args()
    (save_twins if given.twins else save_bench)(given.bench, given.gpu)
