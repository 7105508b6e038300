"""What `assert_matches` costs on one call of 16384 x 8192 elements.

python benchmarks/large_failure.py [NAME ...]

A run of all kernels stores its figures.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import recording
import torch

from bitparity.conformance import assert_matches
from zoo import parts

ROWS, COLUMNS, ROWS_AT_ONCE = 16384, 8192, 256
KERNELS = {
    "correct": parts.Mx(),
    "nibbles swapped": parts.Mx(store_codes=lambda c: c[:, 1::2] | c[:, 0::2] << 4),
    "unexplained": parts.Mx(encode=lambda v: parts.e2m1(v * 2.3)),
    "wrong near -0": parts.Mx(encode=lambda v: parts.e2m1(v).masked_fill((v < 0) & (v > -0.25), 1)),
}


def measure(name: str) -> dict[str, int | str]:
    generator = torch.Generator().manual_seed(0)
    x = torch.empty(ROWS, COLUMNS, dtype=torch.bfloat16).normal_(generator=generator)
    pieces = map(KERNELS[name], x.split(ROWS_AT_ONCE))
    outputs = tuple(map(torch.cat, zip(*pieces, strict=True)))
    held = psutil.Process().memory_info().rss
    started, said = time.process_time(), ["It passes."]
    try:
        assert_matches("quantize/mxfp4.floor", x, outputs)
    except AssertionError as error:
        said = [line for line in str(error).splitlines() if "differ" in line or "xplain" in line]
    seconds, usage = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF)
    added = 1024 * usage.ru_maxrss - held
    cells = {"CPU time": f"{seconds:.1f} s", "Memory added, at most": f"{added / 1e9:.2f} GB"}
    print(f"{name}: {cells}", *said, sep="\n  ")
    return cells


if __name__ == "__main__":
    # A process each, since the peak of memory never falls.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        rows = {name: pool.submit(measure, name).result() for name in sys.argv[1:] or KERNELS}
    if not sys.argv[1:]:
        recording.save("large-failure", {name.capitalize(): row for name, row in rows.items()})
