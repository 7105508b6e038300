"""Do torch's own results lie in the traced ranges? The tests' trial, under many more seeds.

python benchmarks/function_soundness.py --device cuda --seeds 50 --chains 2000 --compiled
"""

import argparse
import sys
import time

import function_steps as steps
import torch

from bitparity.conformance.tracing.settling import kept_roundings


def first_miss(function, kernel, dtype, seeds, device, **options):
    """A description of the first element outside its range, if there is one."""
    graph = None
    for seed in seeds:
        given = steps.operands(seed, dtype, device)
        graph = graph or steps.traced(function, given)
        output = kernel(**given)
        evaluation = steps.evaluation(graph, given, output, **options)
        kept = kept_roundings([evaluation])
        if evaluation.mismatches(kept):
            allowed = evaluation.output_ranges(kept)["output"]
            wrong = (~allowed.admits(output.double())).nonzero()
            at = tuple(wrong[0].tolist())
            x, y, got, low, high = (
                each[at].item() for each in (*given.values(), output, allowed.low, allowed.high)
            )
            return (
                f"seed {seed}, {len(wrong)} wrong, {at}: x {x}, y {y}: {got} not in {low}..{high}"
            )
    return None


def trials(arguments):
    for name, function in steps.STEPS.items():
        if arguments.seeds and (not arguments.only or name in arguments.only):
            for dtype in steps.DTYPES:
                yield name, function, dtype, range(arguments.seeds)
    for seed in range(arguments.first, arguments.first + arguments.chains):
        names, function = steps.random_chain(seed, arguments.length)
        yield f"chain {seed} {names}", function, steps.DTYPES[seed % 3], range(seed, seed + 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=20, help="for each step and dtype")
    parser.add_argument("--only", nargs="*", help="names of steps")
    parser.add_argument("--chains", type=int, default=500, help="random chains of steps")
    parser.add_argument("--first", type=int, default=0, help="the first chain's seed")
    parser.add_argument("--length", type=int, default=4)
    parser.add_argument("--compiled", action="store_true", help="try torch.compile's results")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this")
    arguments = parser.parse_args()
    # Triton's functions are the fast ones.
    options = {"math": "approx"} if arguments.compiled and arguments.device != "cpu" else {}
    started, tried, missed = time.monotonic(), 0, 0
    for name, function, dtype, seeds in trials(arguments):
        if time.monotonic() - started > arguments.seconds:
            break
        if arguments.compiled:
            torch.compiler.reset()
        kernel = torch.compile(function) if arguments.compiled else function
        try:
            miss = first_miss(function, kernel, dtype, seeds, arguments.device, **options)
        except Exception as error:
            miss = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        tried, missed = tried + 1, missed + bool(miss)
        if miss:
            print(f"{name}, {dtype}: {miss}", flush=True)
    print(f"torch {torch.__version__} on {arguments.device}: {missed} of {tried} functions missed")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
