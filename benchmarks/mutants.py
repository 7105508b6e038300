"""Do the tests notice a small mechanical change to a kernel or to the reference?

    python benchmarks/mutants.py [NAME ...] [--seed 0] [--count 42]

It changes one line at a time in a temporary copy of the checkout, and needs no GPU.
"""

import argparse
import contextlib
import gc
import importlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

from mutation import covering
from mutation.edits import Edit, edits_of
from mutation.trial import OUTPUT, first_failure

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only files whose path holds one of these")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=42, help="of kernels, and of the reference")
    options = parser.parse_args()
    with _in_a_copy():
        for title, paths, table in (
            ("kernels", covering.kernel_files(Path()), covering.KERNELS),
            ("reference", covering.reference_files(Path()), covering.REFERENCE),
        ):
            edits = {path: edits_of(path, options.seed) for path in paths}
            lots = {path: random.Random(f"{options.seed}{path}").random() for path in paths}
            files = sorted(filter(edits.get, paths), key=lots.get)
            tally = Counter(
                _verdict(edits[path], covering.steps_for(path, table))
                for path in islice(cycle(files), options.count)
                if any(name in str(path) for name in options.names or [""])
            )
            print(f"{title}: {tally['caught']} caught, {tally['SURVIVED']} survived\n", flush=True)


@contextlib.contextmanager
def _in_a_copy() -> Iterator[None]:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    with tempfile.TemporaryDirectory(prefix="bitparity-mutants-") as folder:
        copy, site = Path(folder, "copy"), Path(folder, "site")
        for name in filter(lambda name: (ROOT / name).is_file(), names):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
        (site / "bitparity").mkdir(parents=True)
        for package in ("reference", "device", "conformance", "reports"):
            (site / "bitparity" / package).symlink_to(copy / package)
        sys.path.insert(0, str(site))
        os.environ.update(PYTHONPATH=str(site), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        os.environ.setdefault("BITPARITY_CACHE_DIR", f"{folder}/cache")
        sys.dont_write_bytecode = False
        for slow in ("conformance.plugin.items", "conformance.adapters.selection"):
            importlib.import_module(f"bitparity.{slow}")
        gc.freeze()
        with contextlib.chdir(copy):
            yield


def _verdict(edits: list[Edit], steps: Sequence[str]) -> str:
    """Takes edits off the list until one compiles."""
    while edits:
        edit = edits.pop(0)
        with _applied(edit):
            failure = first_failure(steps, reimport=edit.path.suffix == ".py")
        if failure and "does not compile" in OUTPUT.read_text(errors="replace"):
            continue
        if failure and first_failure(failure[:1], only=failure[1]):
            raise SystemExit(f"{OUTPUT.read_text()}\n{failure} fails without any change.")
        verdict = "caught" if failure else "SURVIVED"
        by = f" by {failure[1] or 'an import'}" if failure else ""
        print(f"{edit.path}:{edit.number} {verdict}{by}")
        print(f"  - {edit.before.strip()}\n  + {edit.after.strip()}", flush=True)
        return verdict
    return "no edit left"


@contextlib.contextmanager
def _applied(edit: Edit) -> Iterator[None]:
    def write(text: str) -> None:
        edit.path.write_text(text)
        # Python would trust bytecode from the same second.
        for bytecode in edit.path.parent.glob(f"__pycache__/{edit.path.stem}.*"):
            bytecode.unlink()

    original = edit.path.read_text()
    write(edit.applied_to(original))
    try:
        yield
    finally:
        write(original)


if __name__ == "__main__":
    main()
