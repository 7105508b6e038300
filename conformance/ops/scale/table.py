"""The table of `scale/<rule>` contracts."""

from typing import Any

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.options import Options
from bitparity.conformance.ops.scale.delayed import DelayedUpdate
from bitparity.conformance.ops.scale.graphcore_casts import GraphcoreCast, GraphcoreDecode
from bitparity.conformance.ops.scale.tensor_scales import AmaxScale, CurrentScale, MseScale
from bitparity.reference.recipes.tensor_scale_rules import DELAYED_RULES

SCALE_RULES: dict[
    str, type[DelayedUpdate | CurrentScale | AmaxScale | MseScale | GraphcoreCast | GraphcoreDecode]
] = {
    **dict.fromkeys(DELAYED_RULES, DelayedUpdate),
    "current.te": CurrentScale,
    "amax.graphcore": AmaxScale,
    "mse.graphcore": MseScale,
    "cast.graphcore": GraphcoreCast,
    "decode.graphcore": GraphcoreDecode,
}


def scale_fields(subject: str, options: Options) -> dict[str, Any]:
    return SCALE_RULES[subject].fields_from(subject, options)


def scale_contract(name: str, **fields: Any) -> Contract:
    return SCALE_RULES[name.partition("/")[2]](name=name, **fields)
