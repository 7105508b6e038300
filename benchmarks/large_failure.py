"""What `assert_matches` costs on one call of 16384 x 8192 elements.

python benchmarks/large_failure.py [--device cuda] [NAME ...]

A run without names stores its figures. On a GPU it takes only the correct kernel, since a failure
is explained on the host.
"""

import argparse
import resource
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


def measure(name: str, device: str) -> dict[str, int | str]:
    generator = torch.Generator(device).manual_seed(0)
    x = torch.empty(ROWS, COLUMNS, dtype=torch.bfloat16, device=device)
    x.normal_(generator=generator)
    with torch.device(device):
        pieces = list(map(KERNELS[name], x.split(ROWS_AT_ONCE)))
    outputs = tuple(map(torch.cat, zip(*pieces, strict=True)))
    del pieces
    if x.is_cuda:
        torch.cuda.synchronize()
    held, said = psutil.Process().memory_info().rss, ["It passes."]
    clock, cpu = time.perf_counter(), time.process_time()
    try:
        assert_matches("quantize/mxfp4.floor", x, outputs)
    except AssertionError as error:
        said = [line for line in str(error).splitlines() if "differ" in line or "xplain" in line]
    clock, cpu = time.perf_counter() - clock, time.process_time() - cpu
    added = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - held
    cells: dict[str, int | str] = {
        "Wall clock": f"{clock:.2f} s",
        "CPU time": f"{cpu:.1f} s",
        "Host memory added, at most": f"{added / 1e9:.2f} GB",
    }
    print(f"{name}: {cells}", *said, sep="\n  ", flush=True)
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(KERNELS))
    parser.add_argument("--device", default="cpu", help="where the tensors are")
    given = parser.parse_args()
    usual = list(KERNELS) if given.device == "cpu" else ["correct"]
    # A process each, since the peak of memory never falls.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        rows: recording.Rows = {
            name.capitalize(): pool.submit(measure, name, given.device).result()
            for name in given.names or usual
        }
    if not given.names:
        gpu = "" if given.device == "cpu" else torch.cuda.get_device_name()
        note = f"torch had {torch.get_num_threads()} threads."
        recording.save(f"large-failure-{given.device}", rows, hardware=gpu, note=note)
