"""torch's own result always lies in the range, for each rule and for random graphs of them."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bitparity.conformance import assert_matches
from bitparity.conformance.tracing import rules, settling
from bitparity.conformance.tracing.evaluation import name_of
from bitparity.conformance.tracing.graph import trace

INF, NAN = float("inf"), float("nan")
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 448.0, 464.0, 65504.0, 6e-8, 1e-40, -1e-38, 3e38, -3e38]
INDEX = torch.tensor([3, 0, 5])


def written(x, y):
    out = torch.empty_like(x)
    out[:, :16], out[:, 16:] = y[:, :16], x[:, 16:]
    out[2], out[INDEX] = x[0], y[:3]
    return out


# Each keeps the shape [8, 32], so that they can be chained.
STEPS = {
    **{name: lambda x, y, f=name: getattr(torch, f)(x, y) for name in ("add", "sub", "mul", "div")},
    **{name: lambda x, y, f=name: getattr(torch, f)(x, y) for name in ("maximum", "minimum")},
    **{
        name: lambda x, y, f=name: getattr(torch, f)(x)
        for name in (
            *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "reciprocal", "neg"),
            *("tanh", "erf", "sigmoid", "sin", "cos", "abs", "relu", "round", "floor", "ceil"),
            "trunc",
        )
    },
    **{
        name: lambda x, y, f=name: torch.where(getattr(torch, f)(x, y), x, -y)
        for name in ("lt", "le", "gt", "ge", "eq", "ne")
    },
    **{f"pow {n}": lambda x, y, n=n: x**n for n in (1, 2, 3, -1, 0.5, -0.5)},
    **{
        name: lambda x, y, f=name: getattr(torch, f)(x, -1, keepdim=True).expand(8, 32)
        for name in ("sum", "mean", "amax", "amin", "var")
    },
    **{
        str(dtype): lambda x, y, d=dtype: x.to(d).to(x.dtype)
        for dtype in (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
    },
    "fnuz": lambda x, y: x.to(torch.float8_e4m3fnuz).to(x.dtype),
    "two to the": lambda x, y: 2**x,
    "frequencies": lambda x, y: 10000.0**x,
    "numbers": lambda x, y: (x + 0.1) * 1.702 / 3 - 1,
    "0-d": lambda x, y: x * torch.tensor(0.1) / torch.tensor(0.7),
    "alpha": lambda x, y: torch.add(x, y, alpha=3),
    "threshold": lambda x, y: torch.where(x > 0.1, x, 0.3),
    "isnan": lambda x, y: torch.where(x.isnan(), y, x),
    "clamp": lambda x, y: x.clamp(-0.3, 7),
    "columns": lambda x, y: x - x.sum(0),
    "max": lambda x, y: x.max(-1, keepdim=True).values + y - y.min(),
    "cumsum": lambda x, y: x.cumsum(-1),
    "int8": lambda x, y: x.nan_to_num().clamp(-127, 127).round().to(torch.int8).to(x.dtype),
    "bits": lambda x, y: (((x > 0).int() << 3 | (y > 0).int()) + 2).to(x.dtype),
    "patterns": lambda x, y: x.half().view(torch.int16).view(torch.float16).to(x.dtype),
    "positions": lambda x, y: (
        x * torch.arange(32, dtype=x.dtype) + torch.full((32,), 0.1, dtype=x.dtype)
    ),
    "moves": lambda x, y: torch.cat(x.T.flip(0).reshape(8, 32).chunk(2, -1)[::-1], -1),
    "gathers": lambda x, y: x[INDEX].repeat(3, 1)[:8].gather(0, INDEX[:1].expand(8, 32)),
    "pad": lambda x, y: F.pad(x[:, :30], (1, 1), value=0.1),
    "writes": written,
    "softmax": lambda x, y: x.softmax(-1),
    "silu": lambda x, y: F.silu(x),
    "gelu": lambda x, y: F.gelu(x, approximate="tanh"),
    "rms_norm": lambda x, y: F.rms_norm(x, (32,), y[0], 1e-6),
    "layer_norm": lambda x, y: F.layer_norm(x, (32,), y[0], y[1]),
}


@pytest.fixture(autouse=True)
def however_wide(monkeypatch):
    """Only the ranges are on trial here, and hard values make some too wide to pass a kernel."""
    monkeypatch.setattr(settling, "_is_wide", lambda x: False)


def operands(seed, dtype):
    """Rows of Gaussians at several scales, few-bit values, and hard ones."""
    generator = np.random.default_rng(seed)
    x = generator.standard_normal((2, 8, 32)) * 4.0 ** generator.integers(-3, 4, (2, 8, 1))
    x[:, 4] = np.round(x[:, 4] * 4) / 4
    x[:, 5] = generator.choice(SPECIAL[:10], (2, 32))
    x[:, 6] = generator.choice(SPECIAL, (2, 32))
    x[:, 7] = generator.choice([*SPECIAL, INF, -INF, NAN], (2, 32))
    return tuple(torch.tensor(x).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_each_step(name, dtype):
    for seed in range(2):
        given = operands(seed, dtype)
        assert_matches(STEPS[name], given, STEPS[name](*given))


def random_function(seed):
    generator = random.Random(seed)
    steps = [(generator.choice(list(STEPS)), generator.random()) for _ in range(4)]

    def function(x, y):
        values = [y, x]
        for name, which in steps:
            values.append(STEPS[name](values[-1], values[int(which * len(values))]))
        return values[-1]

    return function


@pytest.mark.parametrize("seed", range(80))
def test_random_graphs(seed):
    function = random_function(seed)
    given = operands(seed, (torch.float32, torch.bfloat16, torch.float16)[seed % 3])
    assert_matches(function, given, function(*given))


def test_every_rule_of_arithmetic_is_tried():
    x, y = operands(0, torch.float32)
    graphs = (trace({"x": x, "y": y}, lambda given, f=f: f(**given)) for f in STEPS.values())
    tried = {name_of(node) for graph in graphs for node in graph.module.graph.nodes}
    allocations = {"empty", "empty_permuted", "empty_strided", "full_like"}
    assert {*rules.ELEMENTWISE, *rules.OTHERS} - tried - allocations == set()
