"""How many mechanical mutants of correct kernels `quick` catches, and where their causes point.

    python benchmarks/unseen_faults.py LOG [NAME ...] [--seed 0] [--count N] [--shard 0 1]
    python benchmarks/unseen_faults.py LOG --store

Each mutant has one known edit, and counts only if a witness input shows it to differ. Seed 0 draws
from an eighth of the edits, which the diagnosis is developed on; any other draws from the rest.
LOG gets a line for each edit, and a second run goes on from there. `--count 0` only tallies.
"""

import argparse
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from mutation import cuda_edits, tally, torch_edits
from mutation.mutant import Mutant
from mutation.subjects.table import SUBJECTS, Subject
from mutation.trials import Bench

from bitparity.conformance.calling.startup import keep_freed_memory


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


def is_for_development(subject: Subject, mutant: Mutant) -> bool:
    return not subject.is_held_out and lot(subject, mutant, "part")[0] < 32


def drawn(seed: int, names: list[str]) -> list[tuple[Subject, Mutant]]:
    """In random order, so that a run that is cut short is a fair sample."""
    chosen = [each for each in SUBJECTS if any(name in each.name for name in names or [""])]
    every = [(subject, mutant) for subject in chosen for mutant in mutants_of(subject)]
    part = [each for each in every if is_for_development(*each) == (seed == 0)]
    return sorted(part, key=lambda each: lot(*each, seed))


def run(log: Path, seed: int, edits: list[tuple[Subject, Mutant]]) -> None:
    done = {(row["subject"], row["line"], row["edit"]) for row in tally.rows_in(log.read_text())}
    keep_freed_memory()
    benches = {subject.name: Bench(subject) for subject in SUBJECTS}
    for subject, mutant in edits:
        if (subject.name, mutant.line, mutant.after) not in done:
            row = {"seed": seed, "subject": subject.name, "family": subject.family}
            row |= {"kind": mutant.kind, "line": mutant.line, "edit": mutant.after}
            row |= benches[subject.name].trial(mutant)
            with log.open("a") as file:
                file.write(json.dumps(row) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("names", nargs="*", help="only the kernels whose name holds one of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, help="the edits to have tried in all")
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "OF"))
    parser.add_argument("--store", action="store_true", help="make LOG the stored record")
    options = parser.parse_args()
    options.log.touch()
    if options.store:
        tally.store(options.log.read_text())
    elif options.count != 0:
        edits, (index, shards) = drawn(options.seed, options.names), options.shard
        print(f"{len(edits):,} edits to draw from", flush=True)
        run(options.log, options.seed, edits[: options.count][index::shards])
    print(tally.text(tally.rows_in(options.log.read_text())))


if __name__ == "__main__":
    main()
