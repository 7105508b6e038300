"""Policies written in a test, and statistics worked out without bitparity."""

import tempfile
from pathlib import Path

import torch
import yaml

from bitparity.conformance.policy import Policy

INPUTS = ["activation", "weight", "gradient"]
TENSORS = [*INPUTS, "output", "dgrad", "wgrad"]
GEMMS = ["fprop", "dgrad", "wgrad"]
STATISTICS = ["min", "max", "mean", "std", "l1_norm", "l2_norm", "cur_amax", "dynamic_range"]
LOG_ALL = {"tensors": TENSORS, "stats": STATISTICS}


def policy_text(layers=None, **features):
    enabled = {name: {"enabled": True, **options} for name, options in features.items()}
    layers = layers or {"layer_types": ["all"]}
    return yaml.safe_dump(
        {"only": {"enabled": True, "layers": layers, "transformer_engine": enabled}}
    )


def policy_of(layers=None, **features):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "policy.yaml")
        path.write_text(policy_text(layers, **features))
        return Policy.load(path)


def in_float64(*feeds):
    x = torch.cat([feed.detach().double().flatten() for feed in feeds])
    size = x.abs()
    spread = size.max().log2() - size[size > 0].min().log2()
    values = x.min(), x.max(), x.mean(), x.std(), size.sum(), x.norm(), size.max(), spread
    return dict(zip(STATISTICS, map(float, values), strict=True))


def logged(stats, layer, tensor):
    return {key[2]: value for key, value in stats.items() if key[:2] == (layer, tensor)}


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
