"""Launchers that choose one scale for each tensor, and Graphcore's casts under such a scale."""

import numpy as np
import torch
from torch import Tensor

from bitparity.device.codegen.declarations import format_type
from bitparity.device.runtime.launching import Argument, Entry, blocks_for
from bitparity.device.runtime.tensors import VALUE_TYPES, dense, dense_items, value_type
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.recipes import tensor_scale_rules as rules

_FORMULAS = ("quotient", "reciprocal", "power_of_two")  # Formula in delayed_scaling.cu
_FILE, _TURNS = "scale/choose_scale.cu", 64  # its kTurns
_STATISTICS = {"amax": (1, torch.float32), "exponents": (256, torch.int64)}
_ENTRIES = (
    *(f"gather_{name}<{values}>" for name in _STATISTICS for values in VALUE_TYPES.values()),
    "current_scale",
    "amax_log2_scale",
    "mse_log2_scale",
)


def delayed_update(
    amax_history: Tensor,
    scale: Tensor,
    rule: str = "delayed.te",
    *,
    format: object = "e4m3fn",
    amax_choice: str | None = None,
    margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The next amax history, scale and inverse scale, with a column for each tensor."""
    chosen = rules.DELAYED_RULES[one_of("rule", rule, rules.DELAYED_RULES)]
    history, scale = dense("amax_history", amax_history), dense("scale", scale)
    if (
        history.ndim != 2
        or scale.shape != history.shape[1:]
        or {history.dtype, scale.dtype} != {torch.float32}
    ):
        raise InputError(
            f"amax_history is {history.dtype} {list(history.shape)} and scale {scale.dtype} "
            f"{list(scale.shape)}; give float32 [history length, tensors] and [tensors]."
        )
    outputs = torch.empty_like(history), torch.empty_like(scale), torch.empty_like(scale)
    settings: list[Argument] = [
        np.float32(rules.fp8_format(format).max_value),
        whole_number("margin", margin, 0, rules.MOST_MARGIN),
        _FORMULAS.index(chosen.formula),
        one_of("amax_choice", amax_choice or chosen.amax_choice, rules.AMAX_CHOICES)
        == "most_recent",
        chosen.skips_nan,
        chosen.rests_when_idle,
        chosen.inf_inverts,
    ]
    entry = Entry("scale/delayed_scaling.cu", "delayed_update")
    entry.launch(blocks_for(scale.numel()), [history, scale, *outputs, *history.shape, *settings])
    return outputs


def current_scale(
    x: Tensor, *, format: object = "e4m3fn", epsilon: float = 0.0, power_of_two: bool = False
) -> Tensor:
    limit, floor = (
        np.float32(rules.fp8_format(format).max_value),
        np.float32(rules.as_epsilon(epsilon)),
    )
    return _choose(x, "amax", "current_scale", torch.float32, [limit, floor, power_of_two])


def amax_log2_scale(x: Tensor, format: object) -> Tensor:
    limit = np.float32(rules.float8(format).max_value)
    return _choose(x, "amax", "amax_log2_scale", torch.int32, [limit])


def mse_log2_scale(x: Tensor, format: object) -> Tensor:
    x, chosen = dense("x", x), rules.float8(format)
    kept = {torch.float32: 23, torch.float16: 10}
    if x.dtype not in kept:
        raise InputError(f"x has dtype {x.dtype}; use float32 or float16.")
    binades = (1 << chosen.exponent_bits) - 1 + chosen.mantissa_bits
    lowest = 1 - chosen.bias - chosen.mantissa_bits
    settings: list[Argument] = [x.numel(), lowest, binades, kept[x.dtype] - chosen.mantissa_bits]
    return _choose(x, "exponents", "mse_log2_scale", torch.int32, settings)


def _choose(
    x: Tensor, statistic: str, rule: str, dtype: torch.dtype, settings: list[Argument]
) -> Tensor:
    """Gathers the statistic of `x`, from which one thread of the kernel `rule` takes a scale."""
    x, (size, statistic_dtype) = dense("x", x), _STATISTICS[statistic]
    gathered, scale = x.new_zeros(size, dtype=statistic_dtype), x.new_empty((), dtype=dtype)
    gather = Entry(_FILE, f"gather_{statistic}<{value_type('x', x.dtype)}>", _ENTRIES)
    gather.launch(blocks_for(x.numel(), _TURNS), [x, gathered, x.numel()])
    Entry(_FILE, rule, _ENTRIES).launch(1, [gathered, scale, *settings], block=1)
    return scale


def graphcore_cast(
    x: Tensor, format: object, log2_scale: Tensor | int = 0, *, nan_on_overflow: bool = True
) -> Tensor:
    """The codes of `x * 2**log2_scale`. A tensor's scale is trusted to be in [-32, 32)."""
    x = dense("x", x)
    codes = torch.empty(x.shape, dtype=torch.uint8, device=x.device)
    scale = _on_device(log2_scale, x)
    entry = _graphcore_entry("to_float8", value_type("x", x.dtype), format)
    entry.launch(blocks_for(x.numel()), [x, scale, codes, x.numel(), nan_on_overflow])
    return codes


def graphcore_decode(
    codes: Tensor,
    format: object,
    log2_scale: Tensor | int = 0,
    *,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The codes' values, times `2**log2_scale`."""
    codes = dense_items("codes", codes, 1)
    entry = _graphcore_entry("from_float8", value_type("out_dtype", out_dtype), format)
    scale, values = _on_device(log2_scale, codes), codes.new_empty(codes.shape, dtype=out_dtype)
    entry.launch(blocks_for(codes.numel()), [codes, scale, values, codes.numel()])
    return values


def _graphcore_entry(kernel: str, values: str, format: object) -> Entry:
    codes, kernels = format_type(rules.float8(format)), ("to_float8", "from_float8")
    build = [f"{each}<{name}, {codes}>" for each in kernels for name in VALUE_TYPES.values()]
    return Entry("cast/graphcore.cu", f"{kernel}<{values}, {codes}>", build)


def _on_device(log2_scale: Tensor | int, like: Tensor) -> Tensor:
    if not isinstance(log2_scale, Tensor):
        value = whole_number("log2_scale", log2_scale, *rules.LOG2_SCALES)
        return torch.full((), value, dtype=torch.int32, device=like.device)
    if log2_scale.dtype != torch.int32 or log2_scale.numel() != 1:
        raise InputError(
            f"log2_scale is {log2_scale.dtype} {list(log2_scale.shape)}; give one int32."
        )
    return log2_scale
