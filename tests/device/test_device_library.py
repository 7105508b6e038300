"""The functions that users' kernels call, against NumPy and exact fractions, on either target."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

from bitparity.device.runtime.launching import launch
from bitparity.device.runtime.program import Program

SOURCE = """
struct __align__(8) Pair { float first, second; };
__device__ __noinline__ float same(float x) { __builtin_assume(x == x); return x; }

__global__ void calls(const float* x, float* y) {
  const int i = threadIdx.x, n = blockDim.x;
  const float a = same(x[i]), b = __ldcs(x + n + i), c = __ldcg(x + 2 * n + i);
  const __half ha = a, hb = b, hc = c;
  const __nv_bfloat16 ba = a, bb = b, bc = c;
  const int whole = __float_as_int(b);
  __shared__ unsigned slots[64];
  slots[i] = 5;
  CALLS
}
"""
RANDOM = np.random.default_rng(0)
A = RANDOM.uniform(0.1, 4, 64).astype(np.float32)
B, C = (RANDOM.standard_normal((2, 64)) * 3).astype(np.float32)
# A product on a tie of bfloat16, which only an addend far below a double's last bit breaks.
A[0], B[0], C[0] = 1.5, 1 + 3 * 2**-7, 2.0**-80
WHOLE = B.view(np.int32).astype(np.int64)


def rounded(exact, dtype, direction="rn"):
    """By looking at the neighbours, and so without a second rounding."""

    def one(value):
        near = np.array(float(value)).astype(dtype)
        around = [float(np.nextafter(near, np.array(to, dtype))) for to in (-np.inf, np.inf)]
        below = max(each for each in (*around, float(near)) if each <= value)
        above = min(each for each in (*around, float(near)) if each >= value)
        distance = value - Fraction(below) - (Fraction(above) - value)
        nearest = below if distance < 0 else above if distance > 0 else float(near)
        return {"rn": nearest, "ru": above, "rd": below, "rz": min(below, above, key=abs)}[
            direction
        ]

    return np.array([one(value) for value in exact])


def fractions(x):
    return np.array([Fraction(float(each)) for each in x])


def in_warps(reduce, values):
    return np.repeat(reduce(values.reshape(2, 32), axis=1), 32)


def exact_calls():
    a, b, c = map(fractions, (A, B, C))
    calls = {}
    for suffix in ("ru", "rd", "rz"):
        results = {
            "fadd_?(a, b)": a + b,
            "fsub_?(a, b)": a - b,
            "fmul_?(a, b)": a * b,
            "fdiv_?(a, b)": a / b,
            "frcp_?(b)": 1 / b,
            "fmaf_?(a, b, c)": a * b + c,
            "fsqrt_?(a)": fractions(np.sqrt(A.astype(float))),
            "int2float_?(whole)": fractions(WHOLE),
            "uint2float_?(whole)": fractions(WHOLE % 2**32),
        }
        for call, exact in results.items():
            calls["__" + call.replace("?", suffix)] = rounded(exact, np.float32, suffix)
    for p, dtype, pair in ("h", np.float16, "__half2"), ("b", ml_dtypes.bfloat16, "__nv_bfloat162"):
        a, b, c = (fractions(each.astype(dtype)) for each in (A, B, C))
        calls[f"__hfma({p}a, {p}b, {p}c)"] = rounded(a * b + c, dtype)
        pairs = ", ".join(f"{pair}({p}c, {p}{name})" for name in "abc")
        calls[f"__hfma2({pairs}).y"] = rounded(a * b + c, dtype)
        for name in ("rint", "floor", "ceil", "trunc"):
            calls[f"h{name}({p}b)"] = getattr(np, name)(B.astype(dtype).astype(float))
    small = WHOLE >> 12
    groups = (WHOLE & 3).reshape(2, 32)
    return calls | {
        "__float2int_ru(b)": np.ceil(B),
        "__float2int_rd(b)": np.floor(B),
        "__float2uint_rn(b)": np.rint(B).clip(0),
        "__float2uint_ru(b)": np.ceil(B).clip(0),
        "__float2uint_rd(b)": np.floor(B).clip(0),
        "__int2float_rn(whole)": WHOLE.astype(np.float32),
        "__syncthreads_count(b > 0)": np.full(64, (B > 0).sum()),
        "__syncthreads_or(i == 40) != 0": np.ones(64),
        "__syncthreads_and(i != 40) != 0": np.zeros(64),
        "__reduce_add_sync(~0u, whole >> 12)": in_warps(np.sum, small),
        "__reduce_min_sync(~0u, whole >> 12)": in_warps(np.min, small),
        "__reduce_max_sync(~0u, whole >> 12)": in_warps(np.max, small),
        "__reduce_xor_sync(~0u, whole & 255u)": in_warps(np.bitwise_xor.reduce, WHOLE & 255),
        "__popc(__match_any_sync(~0u, whole & 3))": (groups[..., None] == groups[:, None]).sum(-1),
        "(atomicCAS(slots + i, i, 9), slots[i])": np.where(np.arange(64) == 5, 9, 5),
        "(atomicInc(slots + i, 7), slots[i])": np.where(np.arange(64) == 5, 0, 6),
        "(atomicDec(slots + i, 7), slots[i])": np.where(np.arange(64) == 5, 7, 5),
    }


def approximate_calls():
    """Each with its relative error. The arguments keep the results away from zero."""
    a, h = A.astype(float), A.astype(np.float16).astype(float)
    fast = {
        "rsqrtf(a)": a**-0.5,
        "__expf(a)": np.exp(a),
        "__exp10f(a)": 10**a,
        "__logf(a + 2)": np.log(a + 2),
        "__log2f(a + 2)": np.log2(a + 2),
        "__log10f(a + 2)": np.log10(a + 2),
        "__powf(a, 1.5f)": a**1.5,
        "__cosf(a / 4)": np.cos(a / 4),
        "normcdff(a)": [math.erfc(-each / 2**0.5) / 2 for each in a],
    }
    halves = {"hexp(ha)": np.exp(h), "hrsqrt(ha)": h**-0.5, "h2rcp(__half2(hb, ha)).y": 1 / h}
    return {call: (x, 2**-19) for call, x in fast.items()} | {
        call: (x, 2**-10) for call, x in halves.items()
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_function_gives_what_is_documented(device, tmp_path):
    wanted = {call: (x, 0) for call, x in exact_calls().items()} | approximate_calls()
    lines = (f"__stcs(y + {row} * n + i, float({call}));" for row, call in enumerate(wanted))
    (tmp_path / "calls.cu").write_text(SOURCE.replace("CALLS", "\n".join(lines)))
    x = torch.tensor(np.stack([A, B, C]), device=device)
    y = torch.zeros((len(wanted), 64), device=device)
    launch(Program(tmp_path / "calls.cu", ("calls",), foreign=True), "calls", 1, [x, y], block=64)
    for (call, (values, error)), got in zip(wanted.items(), y.cpu().numpy(), strict=True):
        assert got == pytest.approx(np.ravel(values).astype(float), rel=error, abs=0), call
