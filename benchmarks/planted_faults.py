"""How many planted faults bitparity catches and names, beside the usual tests.

    python benchmarks/planted_faults.py [NAME ...] [--gpu-only] [--verbose]

Faults that need a GPU are left out where there is none. The exit status is 1 if any fault is missed
or misnamed. The figures of each family are stored if all of its faults were run.
"""

import argparse
import sys
from collections import Counter, defaultdict

import recording
import torch

from zoo import FAULTS
from zoo.baselines import usual_tests
from zoo.specimen import Specimen, causes_in

# The families that have baselines of their own, and what their faults' names hold.
FAMILIES = {
    "attention": ("attention-",),
    "cache": ("cache-", "rope-", "indexer-", "mla-"),
    "moe": ("moe-",),
}


def record_of(fault: Specimen) -> str:
    families = [name for name, words in FAMILIES.items() if any(w in fault.name for w in words)]
    return "-".join(["planted-faults", *(["gpu"] if fault.needs_gpu else families[:1])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only faults whose name holds one of these")
    parser.add_argument("--gpu-only", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="print each verdict")
    options = parser.parse_args()
    faults = [
        fault
        for fault in FAULTS
        if (torch.cuda.is_available() if fault.needs_gpu else not options.gpu_only)
        and any(name in fault.name for name in options.names or [""])
    ]
    if not faults:
        parser.error("that selects no fault that can run on this machine")
    tallies: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    scores = []
    print(f"{'fault':31} {'usual tests that fail':22} bitparity")
    for fault in faults:
        usual = usual_tests(fault)
        verdict = fault.check()
        score = fault.score(verdict)
        scores.append(score)
        rows = tallies[record_of(fault)]
        for test, fails in (usual | {"bitparity": score != "missed"}).items():
            rows[test].update({"Faults tried": 1, "Caught": int(fails)})
        rows["bitparity"].update(Named=int(score == "named"), Misnamed=int(score == "misnamed"))
        failing = f"{sum(usual.values())} of {len(usual)}"
        causes = " ".join(sorted(causes_in(verdict)))
        print(f"{fault.name:31} {failing:22} {score} {causes}", flush=True)
        if options.verbose:
            print(f"Whether each usual test fails: {usual}", verdict, sep="\n", end="\n\n")
    unfinished = {record_of(fault) for fault in FAULTS if fault not in faults}
    for record, rows in tallies.items():
        rows["bitparity"] = rows.pop("bitparity")  # as the last row
        table: recording.Rows = {test: dict(cells) for test, cells in rows.items()}
        print(f"\n{record}", *(f"{test}: {cells}" for test, cells in table.items()), sep="\n  ")
        if record not in unfinished:
            gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
            recording.save(record, table, hardware=gpu)
    sys.exit("missed" in scores or "misnamed" in scores)


if __name__ == "__main__":
    main()
