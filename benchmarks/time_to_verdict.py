"""How long users wait for a verdict, beside `import torch` and beside another checkout.

python benchmarks/time_to_verdict.py --peer OTHER_CHECKOUT/.venv/bin/python [JOB ...]

Each figure is the user and system time of a whole tree of processes, the least of some rounds in
which the jobs take turns. Both checkouts get this one's examples. A run of all jobs is stored.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import recording

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
COMMAND = ("-m", "bitparity.conformance.cli")
# It reports its own time, without that of the imports and the kernel.
LARGE_CALL = f"""
import json, runpy, time, torch
from bitparity.conformance import assert_matches
quantize = runpy.run_path({str(EXAMPLES / "torch_mxfp4.py")!r})["quantize"]
x = torch.empty(16384, 8192, dtype=torch.bfloat16).normal_()
outputs = tuple(map(torch.cat, zip(*map(quantize, x.split(16)))))
started = time.process_time()
assert_matches("quantize/mxfp4.floor", x, outputs)
print(json.dumps({{"seconds": time.process_time() - started, "elements": x.numel()}}))
"""


@dataclass(frozen=True)
class Job:
    title: str
    arguments: tuple[str, ...]
    rounds: int = 1
    status: int = 0


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    elements: int = 0


def checking(example: str, status: int) -> Job:
    arguments = (*COMMAND, "check", str(EXAMPLES / example))
    return Job(f"`bitparity check examples/{example}`", arguments, 3, status)


IMPORT = Job("`import torch`", ("-c", "import torch"))
JOBS = {
    "check": checking("torch_mxfp4.py", status=0),
    "faulty": checking("faulty_mxfp4.py", status=1),
    "large": Job("`assert_matches` on 2^27 elements", ("-c", LARGE_CALL)),
    "run": Job("`bitparity run --target host`", (*COMMAND, "run", "--target", "host")),
}


def cost_of(job: Job, python: str, folder: Path) -> Cost:
    """With nothing in the cache of builds. The report stays in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"BITPARITY_CACHE_DIR": cache}
        done = subprocess.run(
            [python, *job.arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != job.status:
        sys.exit(f"{job.title} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    if done.stdout.startswith("{"):
        return Cost(**json.loads(done.stdout))
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    record = folder / "bitparity-report/results.json"
    results = json.loads(record.read_bytes())["results"] if record.exists() else []
    return Cost(seconds, sum(result.get("elements", 0) for result in results))


def compared(job: Job, peer: str, folder: Path) -> dict[str, int | str]:
    turns = {"import": (IMPORT, sys.executable), "own": (job, sys.executable), "peer": (job, peer)}
    rounds = [
        [cost_of(*turn, folder / name) for name, turn in turns.items()] for _ in range(job.rounds)
    ]
    importing, own, other = map(min, zip(*rounds, strict=True))
    return {
        "CPU time": f"{own.seconds:.1f} s",
        "Against `import torch`": f"{own.seconds / importing.seconds:.1f}x",
        "Against the peer": f"{own.seconds / other.seconds:.2f}x",
        "Elements compared, against the peer": f"{own.elements / other.elements:.1f}x",
    }


def commit_of(python: str) -> str:
    asked = ["git", "-C", Path(python).parent, "rev-parse", "--short", "HEAD"]
    return subprocess.run(asked, capture_output=True, text=True, check=True).stdout.strip()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--peer", required=True, help="the Python of another checkout")
    parser.add_argument("--out", default="build/time-to-verdict", help="a folder for the reports")
    given = parser.parse_args()
    if unknown := set(given.jobs) - set(JOBS):
        parser.error(f"{', '.join(unknown)} is no job; choose from {', '.join(JOBS)}")
    peer, rows = os.path.abspath(given.peer), {}
    note = f"The peer is commit {commit_of(peer)}. This one had ml_dtypes {version('ml_dtypes')}."
    for name in given.jobs or JOBS:
        rows[JOBS[name].title] = compared(JOBS[name], peer, Path(given.out, name))
        print(JOBS[name].title, rows[JOBS[name].title], flush=True)
    if not given.jobs:
        command = "python benchmarks/time_to_verdict.py --peer OTHER_CHECKOUT/.venv/bin/python"
        recording.save("time-to-verdict", rows, command=command, note=note)
