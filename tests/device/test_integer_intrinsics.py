"""CUDA's integer and SIMD intrinsics against NumPy, on the host target and on a GPU.

CUDA's manual leaves open how a signed average rounds, and reads as if `__vset` gave one bit for
the whole word. Those two follow the PTX that nvcc 13.0 makes of them.
"""

import itertools
import operator

import numpy as np
import pytest
import torch

from bitparity.device.runtime.launching import launch
from bitparity.device.runtime.program import Program


def operands():
    """Every pair of bytes, every triple of some edges, and random words."""
    random = np.random.default_rng(0)
    pairs = random.permutation(np.indices((256, 256), np.uint8).reshape(2, -1), axis=1)
    by_bytes = np.ascontiguousarray(pairs).view(np.uint32)
    edges = [
        0,
        1,
        31,
        32,
        33,
        0x7FFF8000,
        0x80007FFF,
        0x8001FFFF,
        2**23,
        2**31 - 1,
        2**31,
        2**32 - 1,
    ]
    third = random.integers(0, 64, by_bytes.shape[1], np.uint32)
    triples = np.array(list(itertools.product(edges, repeat=3)), np.uint32).T
    words = np.hstack(
        [[*by_bytes, third], triples, random.integers(0, 2**32, (3, 2368), np.uint32)]
    )
    return np.ascontiguousarray(words)


A, B, C = WORDS = operands()


def lanes(words, dtype):
    return words.view(dtype).reshape(len(words), -1).astype(np.int64)


def simd(count):
    """The words that each call gives, with `count` lanes in a word."""
    types = {"s": np.dtype(f"i{4 // count}"), "u": np.dtype(f"u{4 // count}")}
    each_lane, sums = {}, {}
    for sign, dtype in types.items():
        a, b, limits = lanes(A, dtype), lanes(B, dtype), np.iinfo(dtype)
        each_lane |= {
            f"add{sign}s": np.clip(a + b, limits.min, limits.max),
            f"sub{sign}s": np.clip(a - b, limits.min, limits.max),
            f"avg{sign}": np.sign(a + b) * np.ceil(abs(a + b) / 2),
            f"absdiff{sign}": abs(a - b),
            f"max{sign}": np.maximum(a, b),
            f"min{sign}": np.minimum(a, b),
        }
        for relation in ("eq", "ne", "ge", "gt", "le", "lt"):
            name = relation if relation in ("eq", "ne") else relation + sign
            holds = getattr(operator, relation)(a, b)
            each_lane |= {f"set{name}": holds, f"cmp{name}": np.where(holds, -1, 0)}
        sums[f"__vsad{sign}{count}(a, b)"] = abs(a - b).sum(axis=1)
    a, b = lanes(A, types["u"]), lanes(B, types["u"])
    each_lane |= {"add": a + b, "sub": a - b, "haddu": (a + b) // 2}
    calls = {f"__v{name}{count}(a, b)": values for name, values in each_lane.items()}
    a, most = lanes(A, types["s"]), np.iinfo(types["s"]).max
    for name, values in {"abs": abs(a), "neg": -a}.items():
        calls |= {f"__v{name}{count}(a)": values, f"__v{name}ss{count}(a)": values.clip(max=most)}
    packed = {call: values.astype(np.int64).astype(types["u"]) for call, values in calls.items()}
    return {call: values.view(np.uint32).ravel() for call, values in packed.items()} | sums


def dot_products():
    calls = {}
    for sign, word, prefix in (("i", "int", ""), ("u", "unsigned", "u")):
        small, large, bytes_ = lanes(A, f"{sign}1"), lanes(A, f"{sign}2"), lanes(B, f"{sign}1")
        for name, vector, products in (
            ("__dp4a", "char4", small * bytes_),
            ("__dp2a_lo", "short2", large * bytes_[:, :2]),
            ("__dp2a_hi", "short2", large * bytes_[:, 2:]),
        ):
            for left, right in ((word, word), (prefix + vector, f"{prefix}char4")):
                calls[f"{name}(as<{left}>(a), as<{right}>(b), as<{word}>(c))"] = products.sum(1) + C
    return calls


def whole_words():
    """In Python's integers, which do not overflow."""
    a, b, c = WORDS.astype(object)
    signed_a, signed_b = (x.view(np.int32).astype(object) for x in (A, B))
    ab, bc = a + b * 2**32, b + c * 2**32

    def signed(x, bits):
        return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    def by_digits(x, bits, function):
        return np.array([function(f"{each:0{bits}b}") for each in x], object)

    calls = {
        "__mulhi(a, b)": signed_a * signed_b // 2**32,
        "__umulhi(a, b)": a * b // 2**32,
        "__mul64hi(ab, bc)": signed(ab, 64) * signed(bc, 64) // 2**64,
        "__umul64hi(ab, bc)": ab * bc // 2**64,
        "__mul24(a, b)": signed(a, 24) * signed(b, 24) % 2**32,
        "__umul24(a, b)": (a % 2**24) * (b % 2**24),
        "__hadd(int(a), int(b))": (signed_a + signed_b) // 2,
        "__rhadd(a, b)": (signed_a + signed_b + 1) // 2,
        "__uhadd(a, b)": (a + b) // 2,
        "__urhadd(a, b)": (a + b + 1) // 2,
        "__sad(a, b, c)": abs(signed_a - signed_b) + c,
        "__usad(a, b, c)": abs(a - b) + c,
    }
    for suffix, shift in (("", c % 32), ("c", np.minimum(c, 32))):
        calls[f"__funnelshift_l{suffix}(a, b, c)"] = ab * 2**shift // 2**32
        calls[f"__funnelshift_r{suffix}(a, b, c)"] = ab // 2**shift
    for call, x, bits in (("(a)", a, 32), ("ll(ab)", ab, 64)):
        calls[f"__popc{call}"] = by_digits(x, bits, lambda digits: digits.count("1"))
        calls[f"__clz{call}"] = by_digits(x, bits, lambda digits: (digits + "1").find("1"))
        calls[f"__ffs{call}"] = by_digits(x, bits, lambda digits: digits[::-1].find("1") + 1)
        calls[f"__brev{call}"] = by_digits(x, bits, lambda digits: int(digits[::-1], 2))
    for call in ("__mul64hi(ab, bc)", "__umul64hi(ab, bc)", "__brevll(ab)"):
        calls[f"{call} >> 32"] = calls[call] // 2**32
    eight_bytes = np.hstack([lanes(A, "u1"), lanes(B, "u1")])
    selectors = B[:, None] // 16 ** np.arange(4) % 8
    chosen = np.take_along_axis(eight_bytes, selectors, axis=1)
    return calls | {"__byte_perm(a, b, b)": chosen @ 256 ** np.arange(4)}


SOURCE = """
template <class T>
__device__ T as(unsigned word) {
  T value;
  memcpy(&value, &word, 4);
  return value;
}
__global__ void intrinsics(const unsigned* x, unsigned* y) {
  const unsigned n = gridDim.x * blockDim.x, i = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned a = x[i], b = x[n + i], c = x[2 * n + i];
  const unsigned long long ab = 1ull * b << 32 | a, bc = 1ull * c << 32 | b;
  CALLS
}
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_intrinsic_gives_what_is_documented(device, tmp_path):
    wanted = simd(2) | simd(4) | dot_products() | whole_words()
    calls = "\n".join(f"y[{row} * n + i] = {call};" for row, call in enumerate(wanted))
    (tmp_path / "intrinsics.cu").write_text(SOURCE.replace("CALLS", calls))
    program = Program(tmp_path / "intrinsics.cu", ("intrinsics",), foreign=True)
    x = torch.tensor(WORDS.view(np.int32), device=device)
    y = torch.zeros((len(wanted), len(A)), dtype=torch.int32, device=device)
    assert len(A) % 256 == 0
    launch(program, "intrinsics", len(A) // 256, [x, y])
    differences = []
    for (call, values), got in zip(wanted.items(), y.cpu().numpy().view(np.uint32), strict=True):
        words = (values.astype(object) % 2**32).astype(np.uint32)
        for at in np.flatnonzero(words != got)[:1]:
            given = ", ".join(map(hex, WORDS[:, at]))
            differences.append(f"{call} of {given} is {got[at]:#x}, not {words[at]:#x}")
    assert not differences, "\n".join(differences)
