"""The in-tree kernels of the `scale/<rule>` contracts."""

from collections.abc import Callable
from typing import Any

import torch

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.ops.scale.delayed import DelayedUpdate
from bitparity.conformance.ops.scale.graphcore_casts import GraphcoreCast, GraphcoreDecode
from bitparity.conformance.ops.scale.tensor_scales import AmaxScale, CurrentScale, MseScale
from bitparity.device.ops import scaling

_152 = {"format": "e5m2fnuz"}

# Higher profiles run each rule with these options too.
SCALE_OPTIONS: list[tuple[str, dict[str, Any]]] = [
    ("scale/delayed.te", {"format": "e5m2", "amax_choice": "most_recent", "margin": 3}),
    ("scale/delayed.te_2022", {"amax_choice": "max", "margin": 12}),
    ("scale/current.te", {"format": "e5m2", "epsilon": 2.0**-10, "power_of_two": True}),
    ("scale/amax.graphcore", _152),
    ("scale/mse.graphcore", _152),
    ("scale/cast.graphcore", _152 | {"nan_on_overflow": False}),
    ("scale/decode.graphcore", _152 | {"out_dtype": "float16"}),
]


def scale_launcher(contract: Contract) -> Callable[..., Any] | None:
    keywords = dict(contract.options.values())
    match contract:
        case DelayedUpdate(rule=rule):
            return lambda history, scale: scaling.delayed_update(
                history, scale, rule.name, **keywords
            )
        case CurrentScale():
            return lambda x: scaling.current_scale(x, **keywords)
        case AmaxScale(format=format):
            return lambda x: scaling.amax_log2_scale(x, format)
        case MseScale(format=format):
            return lambda x: scaling.mse_log2_scale(x, format)
        case GraphcoreCast():
            return lambda x, log2_scale: scaling.graphcore_cast(
                x, log2_scale=log2_scale, **keywords
            )
        case GraphcoreDecode():
            keywords["out_dtype"] = getattr(torch, keywords["out_dtype"])
            return lambda codes, log2_scale: scaling.graphcore_decode(
                codes, log2_scale=log2_scale, **keywords
            )
    return None
