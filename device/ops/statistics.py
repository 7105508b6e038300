"""The launcher of the statistics kernel."""

import torch
from torch import Tensor

from bitparity.device.runtime.launching import Entry, blocks_for, processors_of
from bitparity.device.runtime.tensors import VALUE_TYPES, dense, per_expert, value_type
from bitparity.reference.recipes.tensor_scale_rules import fp8_format

# As `finish` in statistics.cu writes them. The last four of each need a scale.
MOMENTS = (
    *("lowest", "highest", "smallest", "total", "magnitudes", "squares", "deviations"),
    *("zero_codes", "flushed", "overflowed", "squared_error"),
)
STATISTICS = (
    *("min", "max", "mean", "std", "l1_norm", "l2_norm", "cur_amax", "dynamic_range"),
    *("underflows%", "nonzero_underflows%", "overflows%", "mse"),
)
_OF_LOSSES = 4
_TARGETS = {"e4m3fn": "E4M3", "e5m2": "E5M2"}
_TALLY_WORDS = 10  # sizeof(Tally) / 8
_TURNS, _RESIDENT = 4, 2


def tensor_stats(
    x: Tensor, scale: Tensor | float | None = None, *, format: object = "e4m3fn"
) -> dict[str, Tensor]:
    """Return each statistic of `x` by name, as a 0-d float32.

    A `scale` adds the losses of casting `x * scale` to FP8.
    """
    names = STATISTICS[:-_OF_LOSSES] if scale is None else STATISTICS
    return dict(zip(names, _gather(x, scale, format)[1].unbind(), strict=False))


def tensor_moments(x: Tensor) -> dict[str, float]:
    """The float64 sums behind the statistics, by which feeds merge. It waits for the device."""
    moments = _gather(x, None, None)[0].tolist()
    return {"count": x.numel(), **dict(zip(MOMENTS, moments, strict=True))}


def _gather(x: Tensor, scale: Tensor | float | None, format: object) -> tuple[Tensor, Tensor]:
    x = dense("x", x)
    cast_to = "NoCast" if scale is None else _TARGETS[fp8_format(format).name]
    template = f"gather<{{}}, {cast_to}, {_TURNS}, {_RESIDENT}>"
    build = [*map(template.format, VALUE_TYPES.values()), "finish"]
    gather = Entry("stats/statistics.cu", template.format(value_type("x", x.dtype)), build)
    blocks = max(1, min(blocks_for(x.numel()), processors_of(x.device) * _RESIDENT))
    tallies = torch.empty((blocks, _TALLY_WORDS), dtype=torch.int64, device=x.device)
    moments = torch.empty(len(MOMENTS), dtype=torch.float64, device=x.device)
    statistics = torch.empty(len(STATISTICS), dtype=torch.float32, device=x.device)
    multiplier = None if scale is None else per_expert("scale", scale, x)
    gather.launch(blocks, [x, multiplier, tallies, x.numel()])
    Entry(gather.file, "finish", build).launch(1, [tallies, moments, statistics, blocks, x.numel()])
    return moments, statistics
