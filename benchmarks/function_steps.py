"""Small functions that together use every rule, hard operands, and a trial of torch's results.

Each step takes and gives [8, 32] floats of one dtype, so that steps can be chained.
"""

import random

import numpy as np
import torch
import torch.nn.functional as F

from bitparity.conformance.tracing.evaluation import Evaluation
from bitparity.conformance.tracing.graph import trace
from bitparity.conformance.tracing.options import TracedOptions
from bitparity.conformance.tracing.settling import kept_roundings
from bitparity.reference import decode, encode

INF, NAN = float("inf"), float("nan")
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 448.0, 464.0, 65504.0, 6e-8, 1e-40, -1e-38, 3e38, -3e38]
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FP8 = torch.float8_e4m3fn
NARROW = (FP8, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def index(x, *values):
    return torch.tensor(values or (3, 0, 5), device=x.device)


def grid(x):
    return torch.tensor([-4, -1, -0.25, 0, 0.25, 0.75, 2.5, 5], dtype=x.dtype, device=x.device)


def whole(x):
    """Small integers, some of them near a tie."""
    return (x.float().nan_to_num().clamp(-42, 42) / 6).round().to(torch.int32)


def spread(y, like):
    return y.to(like.dtype).reshape(8, -1).repeat(1, 32)[:, :32]


def written(x, y):
    out = torch.empty_like(x)
    out[:, :16], out[:, 16:] = y[:, :16], x[:, 16:]
    out[2], out[index(x)] = x[0], y[:3]
    return out


def masked_write(x, y):
    out = y.clone()
    out[x * 3 > 1.5] = 0.25
    return out


def packed(x, y):
    codes = encode(x / 3, "e2m1")
    pairs = codes[:, 0::2] | codes[:, 1::2] << 4
    words = pairs.view(torch.float4_e2m1fn_x2).view(torch.int16).view(torch.uint8)
    return decode(torch.stack([words & 15, words >> 4], -1).flatten(1), "e2m1").to(x.dtype)


def power_of_two_above(x, y):
    bits = (x.float().abs() * 1.1 + y.float().abs().mean()).view(torch.int32)
    return ((bits + 0x7FFFFF) & 0x7F800000).view(torch.float32).to(x.dtype)


def grouped(x, y):
    best = (x * 1.1).view(8, 8, 4).amax(-1).topk(3, sorted=False).indices
    mask = torch.zeros_like(x[:, :8]).scatter(1, best, 1).bool()
    return y.masked_fill(~mask.repeat_interleave(4, 1), 0)


def turned(x, y):
    pairs = torch.view_as_complex(x.float().reshape(8, 16, 2).contiguous())
    turns = torch.polar(torch.ones_like(y[0, :16]).float(), y[:, :16].float())
    others = torch.complex(y[:1, 16:].float(), y[1:2, 16:].float()).conj()
    return torch.view_as_real(pairs * turns * others).flatten(1).to(x.dtype)


def scaled_product(x, y):
    a, b = (each.nan_to_num().clamp(-448, 448).to(FP8) for each in (x, y.repeat(4, 1)))
    scale = torch.full((), 0.3, device=x.device)
    return torch._scaled_mm(a, b.T, scale, scale, out_dtype=x.dtype)


def integer_product(x, y):
    a, b = (whole(each).to(torch.int8).repeat(4, 1) for each in (x, y))
    return torch._int_mm(a, b.T)[:8].to(x.dtype)


def magnitude_by_bits(x, y):
    """Three products leave more choices than are listed, so the bits are followed as ranges."""
    bits = (x.float() * 1.1 * 1.3 / 1.7 / 0.9).view(torch.int32)
    sign = bits & 0x80000000
    kept = (((bits ^ sign) | 0xFF) & 0x7FFFFFF0) | sign
    return kept.view(torch.float32).to(x.dtype)


def attention(x, y, **masking):
    """Kernels differ on scores that are not finite."""
    q, k = (each.nan_to_num().clamp(-8, 8).view(1, -1, 8, 8) for each in (x, y))
    out = F.scaled_dot_product_attention(q, k[:, :2], k[:, 2:], enable_gqa=True, **masking)
    return out.reshape(8, 32)


def gradient(forward):
    """Where a difference overflows depends on how the formula is arranged."""

    def step(x, y):
        x = x.detach().float().requires_grad_()
        return torch.autograd.grad(forward(x), x, y.float().clamp(-1e30, 1e30))[0].to(y.dtype)

    return step


def fake_quantized(x, y):
    """torch's kernels differ on values that no integer holds."""
    x, scales = x.nan_to_num().clamp(-99, 99).float(), grid(x).float().abs() + 0.03
    rows = torch.fake_quantize_per_channel_affine(x, scales, index(x, *range(8)).int(), 0, -8, 7)
    return (rows + torch.fake_quantize_per_tensor_affine(x, 0.02, 3, -128, 127)).to(y.dtype)


def grouped_product(x, y):
    return torch._grouped_mm(x[:, :8].contiguous(), torch.stack([y, x, y]), index(x, 3, 3, 8).int())


def product_with_int8(x, y):
    weights = whole(y).to(torch.int8).repeat(4, 1)
    return torch._weight_int8pack_mm(x.clamp(-99, 99), weights, grid(x).repeat(4) * 0.3)


def unary(*names, module=torch):
    return {name: lambda x, y, f=name: getattr(module, f)(x).to(x.dtype) for name in names}


def binary(*names):
    return {name: lambda x, y, f=name: getattr(torch, f)(x, y).to(x.dtype) for name in names}


def on_integers(*names):
    return {
        f"integer {name}": lambda x, y, f=name: getattr(torch, f)(whole(x), whole(y).abs() + 1).to(
            x.dtype
        )
        for name in names
    }


STEPS = {
    **binary("add", "sub", "mul", "div", "maximum", "minimum", "fmax", "fmin", "copysign", "pow"),
    **binary("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_xor"),
    **binary("fmod", "remainder", "floor_divide"),
    **unary("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "atan"),
    **unary("reciprocal", "neg", "tanh", "erf", "sigmoid", "sin", "cos", "abs", "relu", "sign"),
    **unary("round", "floor", "ceil", "trunc", "isnan", "isinf", "signbit", "logical_not"),
    **unary("silu", "softplus", "leaky_relu", "hardtanh", module=F),
    **on_integers("add", "sub", "mul", "floor_divide", "remainder", "maximum", "lt", "eq"),
    **on_integers("bitwise_and", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
    **{f"pow {n}": lambda x, y, n=n: x**n for n in (1, 2, 3, 4, 5, -1, -2, 0.5, -0.5, 1.7)},
    **{
        name: lambda x, y, f=name: spread(getattr(torch, f)(x, -1), x)
        for name in ("sum", "mean", "amax", "amin", "var", "any", "argmax", "argmin", "logsumexp")
    },
    **{
        str(dtype): lambda x, y, d=dtype: x.to(d).to(x.dtype)
        for dtype in (torch.float16, torch.bfloat16, *NARROW, torch.float8_e8m0fnu, torch.bool)
    },
    **{
        f"{name} codes": lambda x, y, f=name: decode(encode(x, f), f).to(x.dtype)
        for name in ("e2m1", "e3m2", "e4m3fn", "e8m0", "int4")
    },
    **{
        f"bits of {dtype}": lambda x, y, d=dtype, i=integers: (
            x.to(d).view(i).flip(0).view(d).to(x.dtype)
        )
        for dtype, integers in (
            (torch.float32, torch.int32),
            (torch.float16, torch.int16),
            (torch.bfloat16, torch.uint8),
            (FP8, torch.int8),
            (torch.float8_e5m2, torch.int32),
        )
    },
    "bits and back": lambda x, y: x.half().view(torch.int16).view(torch.float16).to(x.dtype),
    "two to the": lambda x, y: 2**x,
    "frequencies": lambda x, y: 10000.0**x,
    "numbers": lambda x, y: (x + 0.1) * 1.702 / 3 - 1,
    "three terms": lambda x, y: x + y - x.flip(0) + 1,
    "0-d": lambda x, y: x * torch.tensor(0.1) / torch.tensor(0.7),
    "alpha": lambda x, y: torch.add(x, y, alpha=3),
    "threshold": lambda x, y: torch.where(x > 0.1, x, 0.3),
    "clamp": lambda x, y: x.clamp(-0.3, 7) + y.clamp(min=0),
    "columns": lambda x, y: x - x.sum(0),
    "max": lambda x, y: x.max(-1, keepdim=True).values + y - y.min(),
    "cumsum": lambda x, y: x.float().cumsum(-1).to(x.dtype),
    "short cumsum": lambda x, y: x.view(8, 8, 4).cumsum(-1).view(8, 32),
    "int8": lambda x, y: x.clamp(-127, 127).round().to(torch.int8).to(x.dtype),
    "wrapping": lambda x, y: (whole(x) * 50).to(torch.uint8).to(x.dtype),
    "large integers": lambda x, y: ((whole(x) * 9999991).float() / 1e6).to(x.dtype),
    "shifts": lambda x, y: (((x > 0).int() << 3 | (y > 0).int()) + 2 >> 1 & 6).to(x.dtype),
    "counts": lambda x, y: (whole(x).cumsum(-1) + (y > 1).sum(0)).to(x.dtype),
    "fields": lambda x, y: spread((whole(x).abs().view(8, 16, 2) << index(x, 0, 3)).sum(-1), x),
    "packed": packed,
    "power of two above": power_of_two_above,
    "ue8m0": lambda x, y: (x.float().abs() / 448).log2().ceil().exp2().to(x.dtype),
    "mantissa": lambda x, y: x.frexp().mantissa,
    "exponent": lambda x, y: x.frexp().exponent.to(x.dtype),
    "ldexp": lambda x, y: torch.ldexp(x, whole(y)).to(x.dtype),
    "positions": lambda x, y: x * torch.arange(32).to(x) + torch.full_like(x, 0.1),
    "fractions": lambda x, y: x * torch.arange(0.1, 3.25, 0.1, device=x.device).to(x),
    "moves": lambda x, y: torch.cat(x.T.flip(0).reshape(8, 32).chunk(2, -1)[::-1], -1),
    "windows": lambda x, y: x.unfold(1, 4, 4).reshape(8, 32).roll(3, 1) + y.diagonal()[:, None],
    "gathers": lambda x, y: x[index(x)].repeat(3, 1)[:8].gather(0, index(x)[:1].expand(8, 32)),
    "embedding": lambda x, y: F.embedding(whole(y[:, 0]).abs(), x),
    "pad": lambda x, y: F.pad(x[:, :30], (1, 1), value=0.1),
    "writes": written,
    "masked write": masked_write,
    "masked_scatter": lambda x, y: x.masked_scatter(index(x, *range(32)) % 3 == 0, y),
    "index_add": lambda x, y: x.index_add(0, index(x, 1, 2, 2, 0, 1, 2, 4, 7), y),
    "scatter_add": lambda x, y: x.scatter_add(1, index(x, *range(32)).expand(8, 32) // 2, y),
    "scatter_reduce": lambda x, y: x.scatter_reduce(
        1, index(x, *range(32)).expand(8, 32) // 3, y, "amax"
    ),
    "bucketize": lambda x, y: grid(x)[torch.bucketize(x * 3, grid(x)).clamp(max=7)],
    "searchsorted": lambda x, y: torch.searchsorted(grid(x), x.contiguous(), right=True).to(x),
    "nearest": lambda x, y: grid(x)[(x[..., None] - grid(x)).abs().argmin(-1)],
    "sort": lambda x, y: x.sort(-1).values,
    "stable argsort": lambda x, y: y.gather(0, x.argsort(dim=0, descending=True, stable=True)),
    "topk": lambda x, y: spread(x.topk(4, largest=False).values, x),
    "topk indices": lambda x, y: spread(y.gather(1, (x * 1.1).topk(4).indices), x),
    "min index": lambda x, y: spread(x.min(-1).indices, x),
    "grouped": grouped,
    "complex": turned,
    "nonzero": lambda x, y: x * (index(x, *range(32)) % 2.0).nonzero().sum(),
    "masked_select": lambda x, y: spread(x.masked_select(index(x, *range(32)) > 7), x),
    "histc": lambda x, y: x + (index(x, *range(64)) % 5.0).histc(32, 0, 32).to(x),
    "cummax": lambda x, y: x.cummax(1).values,
    "median": lambda x, y: spread(x.median(1).values, x),
    "cosine": lambda x, y: spread(F.cosine_similarity(x.float(), y.float()), x),
    "strides": lambda x, y: x.contiguous().as_strided((8, 32), (1, 7)),
    "matmul": lambda x, y: x[:, :8] @ y,
    "linear": lambda x, y: F.linear(x, y.repeat(4, 1), y[0]),
    "einsum": lambda x, y: spread(torch.einsum("tkd,tk->td", x.view(8, 4, 8), y[:, :4]), x),
    "scaled_mm": scaled_product,
    "int_mm": integer_product,
    "conv1d": lambda x, y: F.conv1d(x, y[:, None, :4], padding=3, groups=8)[:, :32],
    "softmax": lambda x, y: x.softmax(-1),
    "log_softmax": lambda x, y: x.float().log_softmax(-1).to(x.dtype),
    # For a contiguous tensor some CPUs take oneDNN's, which gives inf for 3e38 and NaN for inf.
    "gelu": lambda x, y: F.gelu(x.T).T,
    "tanh gelu": lambda x, y: F.gelu(x, approximate="tanh"),
    "group_norm": lambda x, y: F.group_norm(x.float(), 2).to(x.dtype),
    "kthvalue": lambda x, y: spread(x.kthvalue(5, 1).values, x),
    "magnitude by bits": magnitude_by_bits,
    "fake_quantize": fake_quantized,
    "grouped_mm": grouped_product,
    "int8pack_mm": product_with_int8,
    "causal attention": lambda x, y: attention(x, y, is_causal=True),
    "masked attention": lambda x, y: attention(x, y, attn_mask=grid(x)[:, None] <= grid(x)),
    "attention to no key": lambda x, y: attention(x, y, attn_mask=grid(x)[:, None] > grid(x)),
    "silu gradient": gradient(F.silu),
    "gelu gradient": gradient(lambda x: F.gelu(x, approximate="tanh")),
    "softmax gradient": gradient(lambda x: x.softmax(-1)),
    "rms_norm gradient": gradient(lambda x: F.rms_norm(x, (32,), eps=1e-6)),
    "layer_norm gradient": gradient(lambda x: F.layer_norm(x, (32,))),
    "rms_norm": lambda x, y: F.rms_norm(x, (32,), y[0], 1e-6),
    "layer_norm": lambda x, y: F.layer_norm(x, (32,), y[0], y[1]),
}


def operands(seed, dtype, device="cpu", hard=True):
    """Rows of Gaussians at several scales, few-bit values, and hard ones."""
    generator = np.random.default_rng(seed)
    x = generator.standard_normal((2, 8, 32))
    if hard:
        x *= 4.0 ** generator.integers(-3, 4, (2, 8, 1))
        x[:, 4] = np.round(x[:, 4] * 4) / 4
        x[:, 5] = generator.choice(SPECIAL[:10], (2, 32))
        x[:, 6] = generator.choice(SPECIAL, (2, 32))
        x[:, 7] = generator.choice([*SPECIAL, INF, -INF, NAN], (2, 32))
    return {
        name: torch.tensor(each).to(dtype).to(device) for name, each in zip("xy", x, strict=True)
    }


def random_chain(seed, length=4):
    """The steps' names, and the function."""
    generator = random.Random(seed)
    steps = [(generator.choice(list(STEPS)), generator.random()) for _ in range(length)]

    def function(x, y):
        values = [y, x]
        for name, which in steps:
            values.append(STEPS[name](values[-1], values[int(which * len(values))]).contiguous())
        return values[-1]

    return [name for name, _ in steps], function


def traced(function, given):
    return trace(given, lambda arguments: function(**arguments))


def evaluation(graph, given, output, **options):
    where = given["x"].device.type
    return Evaluation(graph, given, {"output": output}, TracedOptions(**options), where)


def outside(graph, given, output, **options):
    """The number of elements that are not in their range, under the roundings that fit best."""
    each = evaluation(graph, given, output, **options)
    return each.mismatches(kept_roundings([each]))
