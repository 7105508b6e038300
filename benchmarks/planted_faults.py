"""How many planted faults bitparity catches and names, beside the usual tests.

    python benchmarks/planted_faults.py [NAME ...] [--gpu-only] [--verbose]

Faults that need a GPU are left out where there is none. The exit status is 1 if any fault is missed
or misnamed. A run of all faults, or of one of the selections in `RECORDS`, stores its figures.
"""

import argparse
import sys
from collections import Counter

import recording
import torch

from zoo import FAULTS
from zoo.baselines import usual_tests
from zoo.specimen import causes_in

RECORDS = {
    "": "planted-faults",
    "--gpu-only": "planted-faults-gpu",
    "attention-": "planted-faults-attention",
    "cache- rope- indexer- mla-": "planted-faults-cache",
    "moe-": "planted-faults-moe",
}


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
    tally: Counter[str] = Counter()
    tried: Counter[str] = Counter()
    caught: Counter[str] = Counter()
    print(f"{'fault':31} {'usual tests that fail':22} bitparity")
    for fault in faults:
        usual = usual_tests(fault)
        verdict = fault.check()
        score = fault.score(verdict)
        tally.update(["faults", score])
        tried.update(usual.keys())
        caught.update(name for name, fails in usual.items() if fails)
        failing = f"{sum(usual.values())} of {len(usual)}"
        causes = " ".join(sorted(causes_in(verdict)))
        print(f"{fault.name:31} {failing:22} {score} {causes}", flush=True)
        if options.verbose:
            print(f"Whether each usual test fails: {usual}", verdict, sep="\n", end="\n\n")
    rows: recording.Rows = {
        name: {"Faults tried": count, "Caught": caught[name]} for name, count in tried.items()
    }
    rows["bitparity"] = {
        "Faults tried": tally["faults"],
        "Caught": tally["faults"] - tally["missed"],
        "Named": tally["named"],
        "Misnamed": tally["misnamed"],
    }
    print(*(f"{name}: {cells}" for name, cells in rows.items()), sep="\n")
    if record := RECORDS.get(" ".join(sys.argv[1:])):
        gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
        recording.save(record, rows, hardware=gpu)
    sys.exit(bool(tally["missed"] or tally["misnamed"]))


if __name__ == "__main__":
    main()
