"""Correct cache writers and readers in torch, under every check and many seeds.

    python benchmarks/cache_versions.py [--seeds 10]

The exit status is 1 if any raises an alarm.
"""

import argparse
import sys

from zoo.cache_faults import CORRECT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds, alarms = range(parser.parse_args().seeds), 0
    for specimen in CORRECT:
        verdicts = (specimen.check(seed=seed, only="values" if seed else None) for seed in seeds)
        failed = [verdict for verdict in verdicts if not verdict.passed]
        print(f"{specimen.name}: {len(failed)} of {len(seeds)} seeds fail", *failed[:1], flush=True)
        alarms += len(failed)
    sys.exit(bool(alarms))


if __name__ == "__main__":
    main()
