"""Replays the tensor-core recordings of Khattak and Mikaitis against bitparity's models.

python benchmarks/published_recordings.py FOLDER

FOLDER is `model_validation` in a clone of north-numerical-computing/MATLAB-tensor-core. A recording
is one output of one instruction. Those of a float16 accumulator, which has no model, are left out.
"""

import argparse
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

from bitparity import reference as ref
from bitparity.reference.base.arrays import Array

GENERATIONS = {
    "V100": "volta",
    "A100": "ampere",
    "A2": "ampere",
    "Ada": "ada",
    "L40S": "ada",
    "H100": "hopper",
    "H200": "hopper",
    "B200": "blackwell",
}
DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "E4M3": ml_dtypes.float8_e4m3fn,
    "E5M2": ml_dtypes.float8_e5m2,
}
# So many recordings lie on the diagonal of one product.
_AT_ONCE = 20


def read_words(path: Path, base: int) -> Array:
    """float32 values from their bits, a row for each line."""
    try:
        return np.loadtxt(
            path, np.uint32, converters=lambda word: int(word, base), ndmin=2, encoding="ascii"
        ).view(np.float32)
    except (OSError, ValueError) as error:
        raise ref.InputError(f"cannot read {path}: {error}") from None


def replay(folder: Path) -> tuple[str, int, Array]:
    """For a folder such as H100/bf16: its model, K, and whether each recording is reproduced."""
    gpu, format = folder.parent.name, folder.name
    a, b = (read_words(folder / f"{x}_{gpu}_{format}.txt", 16).astype(DTYPES[format]) for x in "ab")
    c, d = (read_words(folder / f"{x}_{gpu}_fp32.txt", 2).ravel() for x in "cd")
    if a.shape != b.shape or not len(a) == len(c) == len(d) > 0:
        raise ref.InputError(f"the files in {folder} do not hold the same recordings.")
    model = f"{GENERATIONS[gpu]}.mma_sync"
    if model == "hopper.mma_sync" and a.itemsize == 1:
        # These were recorded from a zero accumulator, whatever the file of c says.
        model, c = "hopper.wgmma", np.zeros_like(c)
    parts = (slice(first, first + _AT_ONCE) for first in range(0, len(d), _AT_ONCE))
    ours = np.concatenate(
        [ref.matmul(a[p], b[p], model, c=np.diag(c[p])).diagonal() for p in parts]
    )
    return model, a.shape[1], ours.view(np.uint32) == d.view(np.uint32)


def main(root: Path) -> int:
    """The exit status: 1 if any recording differs."""
    folders = [root / gpu / format for gpu in GENERATIONS for format in DTYPES]
    verdicts = []
    for folder in filter(Path.is_dir, folders):
        model, depth, equal = replay(folder)
        verdicts += equal.tolist()
        differing = "" if equal.all() else f"; line {equal.argmin() + 1} is the first to differ"
        print(
            f"{folder.parent.name:5} {folder.name:5} K = {depth:<3} {model:19}"
            f"{equal.sum():,} of {len(equal):,}{differing}"
        )
    if not verdicts:
        raise ref.InputError(f"{root} has no folder such as H100/bf16; give `model_validation`.")
    print(f"{sum(verdicts):,} of {len(verdicts):,} recordings are reproduced bit for bit.")
    return int(not all(verdicts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        sys.exit(main(parser.parse_args().folder))
    except ref.InputError as error:
        parser.error(str(error))
