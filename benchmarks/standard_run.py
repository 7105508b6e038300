"""How long the standard profile takes on a GPU, with nothing built beforehand.

    python benchmarks/standard_run.py [--out DIR]

With `--seconds`, it runs nothing, and stores the run whose report is in DIR.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import recording

from bitparity.reports import read_record

ARGUMENTS = ("run", "--profile", "standard")


def seconds_of_a_cold_run(out: Path) -> float:
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as nvrtcs:
        environment = os.environ | {"BITPARITY_CACHE_DIR": ours, "CUDA_CACHE_PATH": nvrtcs}
        command = [sys.executable, "-m", "bitparity.conformance.cli", *ARGUMENTS, "--out", out]
        # Ctrl-C reaches the run too, which would be killed before it had written its report.
        signal.signal(signal.SIGINT, lambda *_: None)
        started = time.perf_counter()
        if subprocess.run(command, env=environment).returncode not in (0, 1):
            sys.exit("The run did not finish, so nothing is stored.")
        return time.perf_counter() - started


def store(out: Path, seconds: float, cores: int) -> None:
    record = read_record(out)
    machine, results = record.environment.machine, record.results
    if record.environment.profile != "standard" or "gpu" not in machine or record.scope.deselected:
        sys.exit(f"{out} holds no whole run of the standard profile on a GPU.")
    notes = " ".join(note for result in results for note in result.notes)
    sweeps = list(map(float, re.findall(r"Tried every float32 in ([\d.]+) s", notes)))
    figures = {
        "Wall clock": f"{seconds:.0f} s",
        "Checks that passed": sum(result.status == "pass" for result in results),
        "Checks that failed": sum(result.failed for result in results),
        "Checks without a result": record.scope.selected - len(results),
        "Calls that were judged": sum(result.cases for result in results),
        "One cast on all 2^32 float32 inputs": f"{min(sweeps):.1f} to {max(sweeps):.1f} s",
    }
    by_check: Counter[str] = Counter()
    for result in results:
        by_check[result.check] += result.seconds
    for check, spent in by_check.most_common(5):
        figures[f"Share of the checks' time in `{check}`"] = f"{spent / by_check.total():.0%}"
    recording.Record(
        command="python benchmarks/standard_run.py",
        hardware=f"{machine['gpu']}, with {cores} cores",
        software=f"torch {record.environment.versions['torch']}, {machine['compiler']}",
        date=record.environment.started[:10],
        rows={name: {"Figure": figure} for name, figure in figures.items()},
    ).write("standard-run")
    print(figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="build/standard-run", help="for the report")
    parser.add_argument("--seconds", type=float, help="the wall clock of a run that was made")
    parser.add_argument("--cores", type=int, default=os.cpu_count(), help="that run's cores")
    given = parser.parse_args()
    store(given.out, given.seconds or seconds_of_a_cold_run(given.out), given.cores)
