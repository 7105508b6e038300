"""Faults in the fused operations."""

from functools import partial, reduce
from typing import Any

import torch

from zoo.fused_parts import (
    AddNorm,
    GptOss,
    Te,
    Tensor,
    Tensors,
    bounded_scale,
    in_input_type,
    magnitude,
    to_e4m3,
    two_pass,
)
from zoo.specimen import Specimen, planted

NO_STATISTICS = {"outputs": ["codes", "amax", "scale_inv"], "chain": 256}
GPT_OSS = {"gate_order": "interleaved", "limit": 7.0, "alpha": 1.702, "up_offset": 1.0}
MASKED = GPT_OSS | {"experts": True, "recipe": "fp8_1x128.vllm_fused"}


def fault(kind: str, name: str, op: str, te: Te, *causes: str, **keywords: Any) -> Specimen:
    keywords = {"dtypes": ["bfloat16"], **keywords}
    return planted(kind, name, f"fused/{op}", getattr(te, op), *causes, **keywords)


def add_norm(
    kind: str, name: str, kernel: AddNorm, cause: str, op: str = "rmsnorm_plain", **more: Any
) -> Specimen:
    keywords: dict[str, Any] = {"dtypes": ["bfloat16"], "residual": True, **more}
    if op.endswith("_plain"):
        return planted(
            kind, name, f"fused/{op}", kernel.plain, cause, outputs=["y", "residual"], **keywords
        )
    return planted(kind, name, f"fused/{op}", kernel, cause, **keywords)


def swiglu(kind: str, name: str, kernel: GptOss, *causes: str) -> Specimen:
    keywords: dict[str, Any] = {"dtypes": ["bfloat16"], **GPT_OSS}
    return planted(kind, name, "fused/silu_mul_plain", kernel.plain, *causes, **keywords)


def storing_pairs(x: Tensor, gamma: Tensor) -> Tensor:
    """At an odd width, a row's last store of two values lands on the next row's first."""
    y, rsigma = Te().rmsnorm_plain(x, gamma)
    if x.shape[1] % 2:
        y[1:, 0] = x[1:, 0] * rsigma[:-1] * gamma[-1]
    return y


def multiplying_first(x: Tensor) -> Tensor:
    gate, up = x[:, ::2].float().clamp(max=7), x[:, 1::2].float().clamp(-7, 7)
    return ((up + 1) * gate / (1 + torch.exp(-1.702 * gate))).to(x.dtype)


def ties_away(v: Tensor) -> Tensor:
    # The lowest bit moves a tie outward, and no other value across one.
    return to_e4m3((v.clamp(-448, 448).view(torch.int32) | 1).view(torch.float32))


def unbiased(x: Tensor) -> Tensors:
    mu, variance = two_pass(x)
    return mu, variance * x.shape[1] / torch.tensor(x.shape[1] - 1.0)


def one_pass(x: Tensor) -> Tensors:
    mu = x.mean(1, keepdim=True)
    return mu, (x.square().mean(1, keepdim=True) - mu * mu).clamp(min=0)


def summed_in_turn(v: Tensor, *_: object) -> Tensor:
    return reduce(torch.add, v.bfloat16(), v.new_zeros(v.shape[1], dtype=torch.bfloat16))


def summed_by_tiles(v: Tensor, *_: object) -> Tensor:
    return summed_in_turn(torch.stack([tile.sum(0) for tile in v.split(32)]))


def without_statistics(te: Te) -> Any:
    def kernel(*arguments: Tensor) -> Tensors:
        codes, _, _, *state = te.layernorm(*arguments)
        return codes, *state

    return kernel


def all_but_last_row(x: Tensor, scale: Tensor, amax: Tensor) -> Tensors:
    kept = x.clone()
    kept[-1:] = 0
    return Te().cast_transpose(kept, scale, amax)


def stale_transpose(x: Tensor, scale: Tensor, amax: Tensor) -> Tensors:
    codes, transposed, *state = Te().cast_transpose(x, scale, amax)
    transposed.view(torch.uint8)[:, len(x) // 32 * 32 :] = 0
    return codes, transposed, *state


def halves_swapped(x: Tensor) -> Tensors:
    return Te().silu_mul_quantize(x.roll(x.shape[1] // 2, 1))


ROUNDS = Te(intermediate=in_input_type)
EARLY_AMAX = Te(
    intermediate=in_input_type,
    amax=lambda old, before, after, scale: old.maximum(magnitude(before)),
)
SKIPS_LAST = Te(summed=lambda v, codes, scale: v[:-1].sum(0))
ADDED, DROPPED = "intermediate_dtype=input", "intermediate_dtype=float32"
EARLY = "amax_taken=before_rounding"
NARROW = "sums-in-16-bits"

FAULTS = [
    fault("op order", "erf-for-tanh", "gelu", Te(approximate="none"), "erf-gelu"),
    fault(
        "op order", "erf-slope", "cast_transpose_dbias_dgelu", Te(approximate="none"), "erf-gelu"
    ),
    fault(
        "op order",
        "eps-outside-root",
        "layernorm",
        Te(inverse_root=lambda variance: 1 / (variance.sqrt() + 1e-5)),
        "eps-outside-root",
    ),
    fault("op order", "variance-over-n-1", "layernorm", Te(moments=unbiased), "unbiased-variance"),
    fault("op order", "one-pass-variance", "layernorm", Te(moments=one_pass), "one-pass-variance"),
    planted(
        "op order",
        "variance-over-n-1-unseen",
        "fused/layernorm",
        without_statistics(Te(moments=unbiased)),
        "unbiased-variance",
        dtypes=["float16"],
        **NO_STATISTICS,
    ),
    fault(
        "op order",
        "dbias-from-codes",
        "cast_transpose_dbias",
        Te(summed=lambda v, codes, scale: (codes.float() / scale).sum(0)),
        "dbias-from-codes",
    ),
    fault(
        "rounding", "dbias-in-16-bits", "cast_transpose_dbias", Te(summed=summed_in_turn), NARROW
    ),
    fault("rounding", "dgamma-in-16-bits", "rmsnorm_backward", Te(summed=summed_by_tiles), NARROW),
    fault("rounding", "intermediate-added", "gelu", ROUNDS, ADDED),
    fault("rounding", "intermediate-dropped", "rmsnorm", Te(), DROPPED, intermediate_dtype="input"),
    fault("rounding", "rounded-after-amax", "layernorm", EARLY_AMAX, ADDED, EARLY),
    fault(
        "op order", "amax-before-narrowing", "layernorm_plain", EARLY_AMAX, EARLY, with_amax=True
    ),
    fault(
        "rounding",
        "rounded-before-gamma",
        "rmsnorm_quantize",
        Te(factor=in_input_type),
        "factor_dtype=input",
    ),
    fault(
        "op order",
        "gelu-amax-after-scaling",
        "gelu",
        Te(amax=lambda old, before, after, scale: old.maximum(magnitude(after * scale))),
        "amax-after-scaling",
    ),
    fault(
        "op order",
        "norm-amax-overwritten",
        "rmsnorm",
        Te(amax=lambda old, before, after, scale: magnitude(after)),
        "amax-overwritten",
    ),
    fault(
        "empty/unwritten", "dbias-short", "cast_transpose_dbias", SKIPS_LAST, "sum-skips-last-row"
    ),
    fault(
        "empty/unwritten", "dgamma-short", "layernorm_backward", SKIPS_LAST, "sum-skips-last-row"
    ),
    planted(
        "empty/unwritten",
        "last-row-left-out",
        "fused/cast_transpose",
        all_but_last_row,
        "last-rows",
        dtypes=["bfloat16"],
    ),
    planted(
        "empty/unwritten",
        "transposed-tail-zero",
        "fused/cast_transpose",
        stale_transpose,
        "partial-tile",
        dtypes=["bfloat16"],
    ),
    fault("rounding", "gelu-ties-away", "gelu", Te(encode=ties_away), "rounding=ties_away"),
    fault("rounding", "norm-ties-away", "layernorm", Te(encode=ties_away), "rounding=ties_away"),
    planted(
        "packing/layout",
        "gate-and-up-swapped",
        "fused/silu_mul_quantize",
        halves_swapped,
        "gate-and-up-swapped",
        dtypes=["bfloat16"],
    ),
    add_norm(
        "empty/unwritten",
        "residual-not-written",
        AddNorm(stored=lambda x, old: old),
        "residual-not-updated",
    ),
    add_norm(
        "rounding",
        "norm-of-rounded-sum",
        AddNorm(normalised=lambda x, old: (x + old).float()),
        "residual_taken=after_rounding",
    ),
    add_norm(
        "scale rule",
        "norm-of-x-alone",
        AddNorm(normalised=lambda x, old: x.float()),
        "norm-skips-residual",
    ),
    add_norm(
        "scale rule",
        "scale-bound-ignored",
        AddNorm(),
        "amax_max=none",
        "rmsnorm_quantize",
        amax_max=1200.0,
    ),
    add_norm(
        "scale rule",
        "scale-bounded-after-dividing",
        AddNorm(scale_of=lambda amax: bounded_scale(amax).clamp(max=1200)),
        "bound-on-scale",
        "rmsnorm_quantize",
        amax_max=1200.0,
    ),
    # As in a public indexer kernel, whose launcher passed float32 weights in the activations' type.
    add_norm(
        "rounding",
        "layernorm-weights-narrowed",
        AddNorm(weight=in_input_type),
        "weights-in-16-bits",
        "layernorm_quantize",
        weight_dtype="float32",
    ),
    swiglu(
        "packing/layout",
        "interleaved-read-as-halves",
        GptOss(split=partial(torch.tensor_split, sections=2, dim=-1)),
        "gate_order=gate_first",
    ),
    swiglu(
        "scale rule",
        "gate-clamped-on-both-sides",
        GptOss(gate=lambda gate: gate.clamp(-7, 7)),
        "gate-limited-below",
    ),
    swiglu(
        "scale rule",
        "up-clamped-on-one-side",
        GptOss(up=lambda up: up.clamp(max=7) + 1),
        "up-not-limited-below",
    ),
    swiglu(
        "scale rule",
        "one-added-before-clamp",
        GptOss(up=lambda up: (up + 1).clamp(-7, 7)),
        "offset-before-limit",
    ),
    # As in a public RMSNorm.
    planted(
        "tail/shape",
        "store-crosses-row",
        "fused/rmsnorm_plain",
        storing_pairs,
        "row-overrun",
        dtypes=["bfloat16"],
        outputs=["y"],
    ),
    # As in vLLM 0.36.
    planted(
        "overflow/NaN",
        "gate-times-up-overflows",
        "fused/silu_mul_plain",
        multiplying_first,
        "product-overflows",
        dtypes=["bfloat16"],
        **GPT_OSS,
    ),
    swiglu("scale rule", "alpha-forgotten", GptOss(alpha=1.0), "alpha=1.0"),
    planted(
        "tail/shape",
        "masked-rows-in-whole-tiles",
        "fused/silu_mul_quantize",
        GptOss(rows=lambda count: count // 16 * 16).masked,
        "expert-tail-rows",
        "unwritten-output",
        dtypes=["bfloat16"],
        **MASKED,
    ),
]
