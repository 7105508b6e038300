"""The in-tree casts, scale rules and statistics."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from bitparity import device
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.ops.cast.contracts import NARROW_FORMATS, Cast, Decode
from bitparity.conformance.ops.scale.delayed import DelayedUpdate
from bitparity.conformance.ops.scale.graphcore_casts import GraphcoreCast, GraphcoreDecode
from bitparity.conformance.ops.scale.tensor_scales import AmaxScale, CurrentScale, MseScale
from bitparity.conformance.ops.stats.contract import Statistics
from bitparity.device.ops import scaling
from bitparity.reference.formats.table import FORMATS, OVERFLOWS, ROUNDINGS

_152 = {"format": "e5m2fnuz"}


def claims(thorough: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "cast/e4m3fn", {"overflow": "nonfinite"}
    yield "cast/e5m2", {"overflow": "saturate"}
    yield from (("cast/e5m2", {"rounding": rounding}) for rounding in ROUNDINGS)
    yield "cast/e8m0", {"rounding": "up", "overflow": "saturate"}
    yield "cast/e8m0", {"rounding": "toward_zero", "overflow": "saturate"}
    yield "decode/e4m3fn", {"out_dtype": "bfloat16"}
    yield "stats/tensor", {"format": "e4m3fn"}
    if not thorough:
        return
    for name in NARROW_FORMATS:
        yield from ((f"cast/{name}", {"rounding": rounding}) for rounding in ROUNDINGS)
        if FORMATS[name].nan_code is not None:
            yield from ((f"cast/{name}", {"overflow": overflow}) for overflow in OVERFLOWS)
    yield "scale/delayed.te", {"format": "e5m2", "amax_choice": "most_recent", "margin": 3}
    yield "scale/delayed.te_2022", {"amax_choice": "max", "margin": 12}
    yield "scale/current.te", {"format": "e5m2", "epsilon": 2.0**-10, "power_of_two": True}
    yield "scale/amax.graphcore", _152
    yield "scale/mse.graphcore", _152
    yield "scale/cast.graphcore", _152 | {"nan_on_overflow": False}
    yield "scale/decode.graphcore", _152 | {"out_dtype": "float16"}
    yield "stats/tensor", {"format": "e5m2"}


def declarations(contract: Contract, thorough: bool) -> dict[str, Any]:
    return {"dtypes": contract.signature.dtypes} if isinstance(contract, Cast) else {}


def launcher(contract: Contract) -> Callable[..., Any] | None:
    keywords = dict(contract.options.values())
    if "out_dtype" in keywords:
        keywords["out_dtype"] = getattr(torch, keywords["out_dtype"], None)
    match contract:
        case Cast(format=format):
            return lambda x, bits=None: device.cast(x, format, random_bits=bits, **keywords)
        case Decode(format=format):
            return lambda codes: device.decode(codes, format, **keywords)
        case Statistics():
            return lambda x, scale=None: device.tensor_stats(x, scale, **keywords)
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
            return lambda codes, log2_scale: scaling.graphcore_decode(
                codes, log2_scale=log2_scale, **keywords
            )
    return None
