"""The claims of the mixture-of-experts kernels."""

import inspect
from collections.abc import Callable
from typing import Any

from bitparity.conformance.core.contract import Contract
from bitparity.device.ops.moe import moe_align, moe_combine, moe_route
from bitparity.device.ops.moe_layer import moe_layer

Claims = list[tuple[str, dict[str, Any]]]

_DEEPSEEK = {"top_k": 8, "scoring": "sigmoid", "bias": True, "groups": 8, "top_groups": 4}
_SKIPPING = {"remote": True, "padding_ids": True}

_QUICK_CLAIMS: Claims = [
    ("moe/route", _DEEPSEEK | {"scaling_factor": 2.5}),
    ("moe/layer", {"scales": "block", **_SKIPPING}),
]
THOROUGH_CLAIMS: Claims = [
    ("moe/route", {"top_k": 6, "groups": 8, "top_groups": 3, "renormalize": False}),
    ("moe/route", {"top_k": 1, "scoring": "sigmoid", "renormalize": False}),
    ("moe/route", {"top_k": 12, "bias": True}),
    ("moe/align", {"num_experts": 257, "block_size": 128, **_SKIPPING}),
    ("moe/align", {"num_experts": 8, "block_size": 48, "remote_pairs": "dropped", **_SKIPPING}),
    ("moe/combine", {"weighted": False}),
    ("moe/combine", {"permuted": True, **_SKIPPING}),
    ("moe/layer", {"gate_up": "interleaved", "activation": "swiglu_oai", "bias": True}),
    ("moe/layer", {"scales": "row", "gate_up": "up_first", "weight_on": "intermediate"}),
    ("moe/layer", {"scales": "tensor", "activation": "gelu", "weight_on": "input"}),
    ("moe/layer", {"scales": "row", "quantized": "weights", "activation": "gelu_tanh"}),
    ("moe/layer", {"scales": "block", "quantized": "weights_and_x", "weight_on": "gate_up"}),
]
_LAUNCHERS: dict[str, Callable[..., Any]] = {
    "moe/route": moe_route,
    "moe/align": moe_align,
    "moe/combine": moe_combine,
    "moe/layer": moe_layer,
}


def claims(thorough: bool) -> Claims:
    return _QUICK_CLAIMS + THOROUGH_CLAIMS if thorough else _QUICK_CLAIMS


def declarations(contract: Contract, thorough: bool) -> dict[str, Any]:
    """The variants of a kernel share its indexing, so they take one dtype and no huge input."""
    is_layer, changed = contract.name == "moe/layer", contract.options.changed()
    if not changed and contract.name in ("moe/layer", "moe/combine"):
        return {"dtypes": ["float16"]} if is_layer else {}
    is_further_layer = is_layer and (contract.name, changed) not in _QUICK_CLAIMS
    declared: dict[str, Any] = {"skip": ("large", "sizes") if is_further_layer else ("large",)}
    return declared | {"dtypes": ["bfloat16"]} if changed else declared


def launcher(contract: Contract) -> Callable[..., Any] | None:
    launch = _LAUNCHERS.get(contract.name)
    if launch is None or contract.options.values().get("ties") == "higher_index":
        return None
    # The other options say which arguments there are, or what else would be accepted.
    parameters = inspect.signature(launch).parameters
    keywords = {
        name: value
        for name, value in contract.options.values().items()
        if name in parameters and parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
    }
    return lambda *arguments: launch(**contract.signature.by_name(arguments), **keywords)
