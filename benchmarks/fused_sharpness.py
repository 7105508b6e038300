"""The share of a fused operation's E4M3 codes that have exactly one allowed value.

python benchmarks/fused_sharpness.py
"""

import numpy as np
import recording

from bitparity.conformance.judging.judge import correct_outputs, judge
from bitparity.conformance.ops.catalogue import get_contract
from bitparity.reference.base.arrays import FLOAT_DTYPES

NO_STATISTICS = ("codes", "amax")
WIDTHS = (512, 4096, 16384)
# The operation, the outputs that the kernel returns if not all, and the options.
JOBS = {
    "GELU": ("gelu", None, {}),
    'GELU, `math="approx"`': ("gelu", None, {"math": "approx"}),
    "dGELU": ("cast_transpose_dbias_dgelu", None, {}),
    "SiLU times up": ("silu_mul_quantize", None, {}),
    "LayerNorm, given its statistics": ("layernorm", None, {}),
    "RMSNorm, given its statistics": ("rmsnorm", None, {}),
    "LayerNorm without statistics, `chain=128`": ("layernorm", NO_STATISTICS, {"chain": 128}),
    "LayerNorm without statistics, `chain=256`": ("layernorm", NO_STATISTICS, {"chain": 256}),
    "LayerNorm without statistics, in any order": ("layernorm", NO_STATISTICS, {}),
    "RMSNorm into `fp8_row.vllm`, `chain=256`": ("rmsnorm_quantize", None, {"chain": 256}),
}


def share_with_one_code(
    op: str, width: int, outputs: tuple[str, ...] | None = None, **options: object
) -> float:
    """On 2^18 standard Gaussian bfloat16 values."""
    contract = get_contract(f"fused/{op}", options)
    drawn = np.random.default_rng(width).standard_normal((2, 2**18 // width, width))
    first, second = drawn.astype(FLOAT_DTYPES["bfloat16"])
    inputs = contract.from_values(first)
    if "dy" in inputs and "x" in inputs:
        inputs["x"] = second
    answer = correct_outputs(contract, inputs)
    judged = judge(contract, inputs, {name: answer[name] for name in outputs or answer})
    assert not any(each.mismatches for each in judged)
    (codes,) = (each for each in judged if each.output == "codes")
    return 1 - codes.open / codes.elements


if __name__ == "__main__":
    rows: recording.Rows = {}
    for name, (op, outputs, options) in JOBS.items():
        shares = {width: share_with_one_code(op, width, outputs, **options) for width in WIDTHS}
        # Rounded down, so that 100% means all.
        rows[name] = {f"Width {n}": f"{int(share * 1e5) / 1e3:g}%" for n, share in shares.items()}
        print(name, rows[name])
    recording.save("sharpness-fused", rows)
