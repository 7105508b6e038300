"""The lines of the operations that reduce a whole tensor: its scale, and its statistics."""

from collections.abc import Iterator

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Part, torch_lines, torch_parts
from bitparity.conformance.ops.scale.delayed import DelayedUpdate
from bitparity.conformance.ops.scale.tensor_scales import CurrentScale
from bitparity.conformance.ops.stats.contract import Statistics
from bitparity.reference.formats.table import get_format


def _scale_from_amax(top: float, otherwise: str) -> str:
    quotient = f"(torch.scalar_tensor({top}) / amax).clamp(max=3.4028234e38)"
    return f"scale = torch.where(amax > 0.0, {quotient}, {otherwise})"


@torch_lines.register
def _of_current_scale(contract: CurrentScale) -> list[str]:
    floor = f".clamp(min={contract.options.epsilon})" if contract.options.epsilon else ""
    return [
        f"amax = x.float().reshape(-1).abs().amax(0){floor}",
        _scale_from_amax(float(contract.format.max_value), "1.0"),
        *["scale = scale.log2().floor().exp2()"] * contract.options.power_of_two,
    ]


@torch_lines.register
def _of_delayed_update(contract: DelayedUpdate) -> list[str]:
    options = contract.options
    return [
        f"amax = amax_history{'[0]' if options.amax_choice == 'most_recent' else '.amax(0)'}",
        _scale_from_amax(get_format(options.format).max_value / 2**options.margin, "scale[0]"),
        "scale_inv = scale.reciprocal()",
        "amax_history = torch.cat([amax_history[:1] * 0.0, amax_history.roll(-1, 0)[1:]])",
    ]


@torch_parts.register
def _counted(contract: Statistics, inputs: Inputs) -> Iterator[Part]:
    x = inputs["x"].reshape(-1)
    yield Part((), {"x": x, "n": np.asarray(x.size, np.float32)})


@torch_lines.register
def _of_statistics(contract: Statistics) -> list[str]:
    return [
        "values = x.float()",
        "min = values.amin(0)",
        "max = values.amax(0)",
        "mean = values.sum(0) / n",
        "std = ((values - mean).pow(2).sum(0) / (n - 1.0)).sqrt()",
        "l1_norm = values.abs().sum(0)",
        "l2_norm = (values * values).sum(0).sqrt()",
        "cur_amax = values.abs().amax(0)",
    ]
