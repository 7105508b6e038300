"""Do torch's own results lie in the traced ranges? The tests' trial, under many more seeds.

    python benchmarks/function_soundness.py --device cuda --processes 16

Each step of function_steps.py is tried in every dtype, and so are random chains of steps. A run
that is not narrowed by --only or --modes stores its figures.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

import function_steps as steps
import recording
import torch

from bitparity.conformance.tracing.settling import kept_roundings

# The operands, and torch's result.
Call = tuple[dict[str, torch.Tensor], torch.Tensor]

MODES = ("eager", "compiled")
WITHIN, TORCH_IS_WRONG, OUTSIDE = "Within the range", "Outside: a fault of torch's", "Outside"
NOT_RUN = "torch cannot run it"
# The steps whose results on a GPU contradict torch's documentation, as docs/rules.md shows.
WRONG_ON_A_GPU = {
    "eager": {"attention to no key"},
    "compiled": {"attention to no key", "remainder", "mantissa", "exponent", "ldexp"},
}


@dataclass(frozen=True)
class Trial:
    """`subject` is a step's name, or a random chain's seed."""

    mode: str
    subject: str | int
    dtype: torch.dtype
    seeds: range

    @property
    def kind(self) -> str:
        return f"{'Steps' if isinstance(self.subject, str) else 'Chains of four'}, {self.mode}"

    def function(self) -> tuple[list[str], Callable[..., torch.Tensor]]:
        """Its steps' names, and the function."""
        if isinstance(self.subject, str):
            return [self.subject], steps.STEPS[self.subject]
        return steps.random_chain(self.subject)


def first_miss(function: Callable[..., torch.Tensor], calls: Sequence[Call], **options: str) -> str:
    """A description of the first element outside its range, if there is one."""
    graph = steps.traced(function, calls[0][0])
    for given, output in calls:
        evaluation = steps.evaluation(graph, given, output, **options)
        kept = kept_roundings([evaluation])
        if evaluation.mismatches(kept):
            allowed = evaluation.output_ranges(kept)["output"]
            wrong = (~allowed.admits(output.double())).nonzero()
            at = tuple(wrong[0].tolist())
            x, y, got, low, high = (
                each[at].item() for each in (*given.values(), output, allowed.low, allowed.high)
            )
            return f"{len(wrong)} wrong, {at}: x {x}, y {y}: {got} not in {low}..{high}"
    return ""


def outcome_of(trial: Trial, device: str) -> str:
    names, function = trial.function()
    kernel, options = function, {}
    if trial.mode == "compiled":
        torch.compiler.reset()
        kernel = torch.compile(function, options={"compile_threads": 1})
        # Triton's functions are the fast ones.
        options = {} if device == "cpu" else {"math": "approx"}
    operands = [steps.operands(seed, trial.dtype, device) for seed in trial.seeds]
    try:
        calls = [(given, kernel(**given)) for given in operands]
    except RuntimeError as error:
        outcome, said = NOT_RUN, " ".join(str(error).split())[:200]
    else:
        said = first_miss(function, calls, **options)
        is_known = device != "cpu" and WRONG_ON_A_GPU[trial.mode].intersection(names)
        outcome = WITHIN if not said else TORCH_IS_WRONG if is_known else OUTSIDE
    if said:
        print(f"{outcome}. {trial} {names}: {said}", flush=True)
    return outcome


def trials(given: argparse.Namespace) -> Iterator[Trial]:
    for mode in given.modes:
        for name in given.only or steps.STEPS:
            for dtype in steps.DTYPES:
                yield Trial(mode, name, dtype, range(given.first, given.first + given.seeds))
        for seed in () if given.only else range(given.first, given.first + given.chains):
            yield Trial(mode, seed, steps.DTYPES[seed % 3], range(seed, seed + 3))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=5, help="for each step and dtype")
    parser.add_argument("--chains", type=int, default=150, help="random chains of steps")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", nargs="+", choices=steps.STEPS, metavar="STEP")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--processes", type=int, default=1)
    given = parser.parse_args()
    every = list(trials(given))
    tallies = {trial.kind: Counter[str]() for trial in every}
    with ProcessPoolExecutor(given.processes) as pool:
        outcomes = pool.map(partial(outcome_of, device=given.device), every)
        for trial, outcome in zip(every, outcomes, strict=True):
            tallies[trial.kind][outcome] += 1
    columns = (WITHIN, OUTSIDE, TORCH_IS_WRONG, NOT_RUN)
    rows: recording.Rows = {
        kind: {"Functions": tally.total(), **{each: tally[each] for each in columns}}
        for kind, tally in tallies.items()
    }
    print(*(f"{kind}: {cells}" for kind, cells in rows.items()), sep="\n")
    if not given.only and given.modes == MODES:
        gpu = "" if given.device == "cpu" else torch.cuda.get_device_name()
        recording.save(f"function-soundness-{given.device}", rows, hardware=gpu)
    return any(tally[OUTSIDE] for tally in tallies.values())


if __name__ == "__main__":
    sys.exit(main())
