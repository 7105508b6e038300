"""Two layers in torch, written in different ways, under every check and many seeds.

    python benchmarks/moe_versions.py [--seeds 10] [--device cuda]

The exit status is 1 if either raises an alarm.
"""

import argparse
import sys

from bitparity.conformance import check
from zoo.moe_parts import LoopedLayer, sorted_layer

VERSIONS = {"looped": LoopedLayer(), "sorted": sorted_layer}
OPTIONS = [{}, {"scales": "block", "remote": True, "padding_ids": True}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    alarms = 0
    for name, layer in VERSIONS.items():
        for options in OPTIONS:
            keywords = {"name": name, "device": given.device, **options}
            # Only `values` depends on the seed.
            verdicts = [
                check(layer, "moe/layer", seed=seed, only="values" if seed else None, **keywords)
                for seed in range(given.seeds)
            ]
            failed = [verdict for verdict in verdicts if not verdict.passed]
            print(f"{name} {options}: {len(failed)} of {given.seeds} seeds fail", *failed[:1])
            alarms += len(failed)
    sys.exit(bool(alarms))


if __name__ == "__main__":
    main()
