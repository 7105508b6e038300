"""How long a quick `check` of one quantiser takes after imports, passing and failing.

python benchmarks/time_to_verdict.py
"""

import time

from bitparity.conformance import check
from zoo import parts

KERNELS = {
    "correct": parts.Mx(),
    "ties away from zero": parts.Mx(encode=lambda v: parts.e2m1(v, "up")),
    "two faults at once": parts.Mx(
        encode=lambda v: parts.e2m1(v, "up"), store_codes=lambda c: c[:, 1::2] | c[:, 0::2] << 4
    ),
    "amax over half a block": parts.Mx(amax=lambda b: b[..., :16].abs().amax(-1, keepdim=True)),
    "unexplained": parts.Mx(encode=lambda v: parts.e2m1(v * 1.05)),
}

if __name__ == "__main__":
    for name, kernel in KERNELS.items():
        started = time.process_time()
        verdict = check(kernel, "quantize/mxfp4.floor")
        print(
            f"{name:24} passed={verdict.passed!s:6} "
            f"{time.process_time() - started:5.1f} CPU seconds"
        )
