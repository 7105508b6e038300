"""What `assert_matches` costs on one faulty call of 16384 x 8192 elements.

python benchmarks/large_failure.py [NAME ...]
"""

import multiprocessing
import resource
import sys
import time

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


def measure(name: str) -> None:
    generator = torch.Generator().manual_seed(0)
    x = torch.empty(ROWS, COLUMNS, dtype=torch.bfloat16).normal_(generator=generator)
    pieces = map(KERNELS[name], x.split(ROWS_AT_ONCE))
    outputs = tuple(map(torch.cat, zip(*pieces, strict=True)))
    started, said = time.process_time(), ["It passes."]
    try:
        assert_matches("quantize/mxfp4.floor", x, outputs)
    except AssertionError as error:
        said = [line for line in str(error).splitlines() if "differ" in line or "xplain" in line]
    seconds, usage = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF)
    print(f"{name}: {seconds:.0f} CPU seconds, {usage.ru_maxrss / 1e6:.1f} GB", *said, sep="\n  ")


if __name__ == "__main__":
    for name in sys.argv[1:] or KERNELS:
        # A process each, since the peak of memory never falls.
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(name,))
        process.start()
        process.join()
