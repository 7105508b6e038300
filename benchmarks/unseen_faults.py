"""How many mechanical mutants of correct kernels `quick` catches, and where their causes point.

    python benchmarks/unseen_faults.py LOG [NAME ...] [--seed 1] [--count 2000] [--shard 0 1]

Each mutant has one known edit, and counts only if a witness input shows it to differ. Seed 0 draws
from an eighth of the edits, which the diagnosis was developed on; any other draws from the rest.
LOG gets a line for each mutant, and a second run goes on from there. `--count 0` only tallies.
"""

import argparse
import hashlib
import inspect
import json
import os
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from mutation import subjects
from mutation.edits import edits_of
from mutation.scoring import Trial, first_failure, pointer_to, pointer_to_step, score, witness
from mutation.torch_edits import Mutant, mutants_of

from bitparity.conformance import cuda_kernel
from bitparity.conformance.core.kernel import Kernel
from bitparity.conformance.core.settings import Settings
from bitparity.conformance.engine.declaring import make_kernel
from bitparity.conformance.engine.run import run_check
from zoo.cuda_faults import EXAMPLE, EXAMPLE_CONTRACT, EXAMPLE_LAUNCH, EXAMPLES

_CPU_SECONDS = 120
_SCORES = ("at the step", "among its rivals", "described", "unexplained", "elsewhere", "missed")


def torch_trials(subject: subjects.Subject) -> Iterator[Trial]:
    kernel, file = subject.kernel, inspect.getfile(subject.kernel)

    @cache
    def original() -> Kernel:
        return make_kernel(kernel, subject.contract or kernel, **subject.keywords)

    def mutated(mutant: Mutant) -> Kernel:
        return Kernel(**vars(original()) | {"function": mutant.build(kernel)})

    for each in mutants_of(kernel, lambda line: not subject.contract or "# " in line):
        pointer = pointer_to(file, each.lines, each.variable, by_line=not subject.contract)
        pointer += "|shifted|repeated-" * (each.kind == "index")
        named = kernel.__name__, subject.family, each.kind, each.after
        yield Trial(*named, pointer, original, partial(mutated, each), subject.is_exact)


def cuda_trials(folder: Path) -> Iterator[Trial]:
    path = EXAMPLES / EXAMPLE

    @cache
    def built(source: str) -> Kernel:
        (copy := folder / f"{hashlib.sha256(source.encode()).hexdigest()}.cu").write_text(source)
        function = cuda_kernel(copy, EXAMPLE_CONTRACT, EXAMPLE_LAUNCH)
        return make_kernel(function, EXAMPLE_CONTRACT, device="host", dtypes="bfloat16")

    for edit in edits_of(path, 0):
        steps = [
            pointer_to_step(s) for word, s in subjects.CUDA_STEPS.items() if word in edit.before
        ]
        texts = (
            partial(built, text) for text in (path.read_text(), edit.applied_to(path.read_text()))
        )
        if steps:
            yield Trial(
                "cuda_mxfp8", ".cu", "text", edit.after.strip(), "|".join(steps), *texts, True
            )


def lot(trial: Trial, seed: object) -> bytes:
    return hashlib.sha256(f"{seed} {trial.subject} {trial.edit}".encode()).digest()


def outcome(trial: Trial) -> dict[str, object]:
    started, mutant = time.process_time(), trial.mutant()
    if not (shown_by := witness(trial.original(), mutant, trial.is_exact)):
        return {"score": "no witness"}
    result = first_failure(mutant)
    cause = result and result.failure and result.failure.cause
    return {
        "score": score(result, trial.pointer),
        "witness": shown_by,
        "cause": cause and " ".join([f"[{cause.id}]", cause.text, *cause.details[:1]]),
        "seconds": round(time.process_time() - started, 1),
    }


def in_a_fork(trial: Trial) -> dict[str, object]:
    """The original has run in this process, so the fork starts warm. It may crash or hang."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
            os.write(writing, json.dumps(outcome(trial)).encode())
        except Exception as error:
            os.write(writing, json.dumps({"score": "error", "cause": repr(error)}).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        said = pipe.read()
    os.waitpid(child, 0)
    return json.loads(said) if said else {"score": "crashed"}


def tally(rows: list[dict[str, str]]) -> None:
    counted = [row for row in rows if row["score"] in _SCORES]
    print(f"{'':12}{'mutants':>8}", *(f"{name:>17}" for name in _SCORES))
    for family in (*sorted({row["family"] for row in counted}), "all"):
        scores = Counter(row["score"] for row in counted if family in ("all", row["family"]))
        print(f"{family:12}{scores.total():8}", *(f"{scores[name]:17}" for name in _SCORES))
    print("Not counted:", dict(Counter(row["score"] for row in rows if row not in counted)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("names", nargs="*", help="only the kernels whose name holds one of these")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=2000, help="the edits to have tried in all")
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "OF"))
    options = parser.parse_args()
    options.log.touch()
    rows = [json.loads(line) for line in options.log.read_text().splitlines()]
    done, warm = {(row["subject"], row["edit"]) for row in rows}, set()
    with tempfile.TemporaryDirectory() as folder:
        every = [
            *(t for each in subjects.SUBJECTS for t in torch_trials(each)),
            *cuda_trials(Path(folder)),
        ]
        drawn = [t for t in every if (lot(t, "part")[0] < 32) == (options.seed == 0)]
        drawn = [t for t in drawn if any(name in t.subject for name in options.names or [""])]
        drawn.sort(key=lambda trial: lot(trial, options.seed))
        print(f"{len(drawn):,} edits to draw from")
        for trial in drawn[: options.count][options.shard[0] :: options.shard[1]]:
            if (trial.subject, trial.edit) in done:
                continue
            if trial.subject not in warm:
                warm.add(trial.subject)
                assert not run_check(trial.original(), "values", Settings()).result.failed, (
                    trial.subject
                )
            named = {name: getattr(trial, name) for name in ("subject", "family", "kind", "edit")}
            rows.append(named | in_a_fork(trial))
            with options.log.open("a") as log:
                print(json.dumps(rows[-1]), file=log)
    tally(rows)


if __name__ == "__main__":
    main()
