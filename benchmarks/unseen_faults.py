"""How many mechanical mutants of correct kernels `quick` catches, and where their causes point.

    python benchmarks/unseen_faults.py LOG [NAME ...] [--seed 0] [--count 4000] [--shard 0 1]

Each mutant has one known edit, and counts only if a witness input shows it to differ. Seed 0 draws
from an eighth of the edits, which the diagnosis is developed on; any other draws from the rest.
LOG gets a line for each edit, and a second run goes on from there. `--count 0` only tallies.
"""

import argparse
import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from mutation import cuda_edits, torch_edits
from mutation.mutant import Mutant
from mutation.subjects.table import SUBJECTS, Subject
from mutation.trials import Bench, Row

_SCORES = (
    *("at the step", "among its rivals", "described", "unexplained", "elsewhere"),
    *("bitparity failed", "missed"),
)


def mutants_of(subject: Subject) -> Iterable[Mutant]:
    if isinstance(subject.kernel, Path):
        return cuda_edits.mutants_of(subject.kernel)
    every = torch_edits.mutants_of(
        subject.kernel, lambda line: not subject.contract or "# " in line
    )
    # Such a contract allows most of these casts.
    return (each for each in every if each.kind != "cast" or subject.freedom != "16 bits")


def lot(subject: Subject, mutant: Mutant, seed: object) -> bytes:
    return hashlib.sha256(f"{seed} {subject.name} {mutant.after}".encode()).digest()


def drawn(seed: int, names: list[str]) -> list[tuple[Subject, Mutant]]:
    """In random order, so that a run that is cut short is a fair sample."""
    chosen = [each for each in SUBJECTS if any(name in each.name for name in names or [""])]
    every = [(subject, mutant) for subject in chosen for mutant in mutants_of(subject)]
    part = [each for each in every if (lot(*each, "part")[0] < 32) == (seed == 0)]
    return sorted(part, key=lambda each: lot(*each, seed))


def tally(rows: list[Row]) -> None:
    counted = [row for row in rows if row["score"] in _SCORES]
    groups = {
        f: [r for r in counted if r["family"] == f] for f in sorted({r["family"] for r in counted})
    }
    groups |= {"all": counted, "as .cu": [r for r in counted if r["subject"].endswith(".cu")]}
    print(f"{'':12}{'mutants':>8}", *(f"{name:>17}" for name in _SCORES))
    for name, group in groups.items():
        scores = Counter(row["score"] for row in group)
        print(f"{name:12}{len(group):8}", *(f"{scores[each]:17}" for each in _SCORES))
    print("Not counted:", dict(Counter(r["score"] for r in rows if r["score"] not in _SCORES)))
    print(f"{sum(row['seconds'] for row in rows):,.0f} s of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("names", nargs="*", help="only the kernels whose name holds one of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="the edits to have tried in all")
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "OF"))
    options = parser.parse_args()
    options.log.touch()

    def rows() -> list[Row]:
        return [json.loads(line) for line in options.log.read_text().splitlines()]

    done = {(row["subject"], row["line"], row["edit"]) for row in rows()}
    benches = {subject.name: Bench(subject) for subject in SUBJECTS}
    edits = drawn(options.seed, options.names)
    print(f"{len(edits):,} edits to draw from", flush=True)
    for subject, mutant in edits[: options.count][options.shard[0] :: options.shard[1]]:
        if (subject.name, mutant.line, mutant.after) not in done:
            row = {"subject": subject.name, "family": subject.family, "kind": mutant.kind}
            row |= {"line": mutant.line, "edit": mutant.after} | benches[subject.name].trial(mutant)
            with options.log.open("a") as log:
                log.write(json.dumps(row) + "\n")
    tally(rows())


if __name__ == "__main__":
    main()
