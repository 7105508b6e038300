"""The command line of the scripts that show libraries' faults."""

import argparse
import multiprocessing
from collections.abc import Callable, Mapping


def show_each(defects: Mapping[str, Callable[[], object]]) -> None:
    """Each has a process of its own, since some leave the GPU's context unusable."""
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(defects))
    names = parser.parse_args().names or defects
    if unknown := [name for name in names if name not in defects]:
        parser.error(f"no fault is named {unknown[0]}; choose from {', '.join(defects)}")
    for name in names:
        print(name, flush=True)
        process = multiprocessing.get_context("fork").Process(target=defects[name])
        process.start()
        process.join()
        print(f"  exit status {process.exitcode}", flush=True)
