"""Paged attention with planted faults. Each is `Tiled` with one part replaced."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from zoo.attention_baselines import libraries_tests
from zoo.attention_parts import Tensor, Tiled
from zoo.specimen import Specimen, planted

FP8 = torch.float8_e4m3fn
# These are true too of a kernel that strays into unused slots, when those hold NaN.
READS_POISON = ("unused-slots-leak", "nan-made")


def fault(
    kind: str, name: str, right: Tiled, parts: dict[str, Any], *causes: str, **options: Any
) -> Specimen:
    name, kernel = f"attention-{name}", replace(right, **parts)
    TWINS[name] = right
    specimen = planted(
        kind, name, "attention/paged", kernel, *causes, dtypes=["bfloat16"], **options
    )
    return replace(specimen, usual=partial(libraries_tests, right))


def first_rows_pages(table: Tensor, row: int, keys: Tensor, page_size: int) -> Tensor:
    return table[0, keys // page_size]


def one_page_for_64_keys(table: Tensor, row: int, keys: Tensor, page_size: int) -> Tensor:
    first = (keys - keys % max(64 // page_size * page_size, page_size)) // page_size
    return table[row, first] + keys // page_size - first


def wrapping_at_256_pages(table: Tensor, row: int, keys: Tensor, page_size: int) -> Tensor:
    return table[row, keys // page_size % 256]


def third_page_for_fourth(table: Tensor, row: int, keys: Tensor, page_size: int) -> Tensor:
    places = keys // page_size
    return table[row, torch.where(places == 3, 2, places)]


def truncated(out: Tensor, dtype: torch.dtype) -> Tensor:
    return (out.view(torch.int32) & ~0xFFFF).view(torch.float32).to(dtype)


def window_of(keys_seen: int) -> dict[str, Any]:
    return {"sees": lambda positions, keys: (keys <= positions) & (keys > positions - keys_seen)}


# For each fault, the kernel without it.
TWINS: dict[str, Tiled] = {}
PLAIN, SPLIT = Tiled(), Tiled(splits=4)

FAULTS = [
    fault(
        "packing/layout",
        "first-rows-pages",
        PLAIN,
        {"page_of": first_rows_pages},
        "first-sequences-pages",
        *READS_POISON,
    ),
    fault(
        "packing/layout",
        "one-page-a-tile",
        PLAIN,
        {"page_of": one_page_for_64_keys},
        "one-page-for-a-tile",
        *READS_POISON,
    ),
    fault(
        "packing/layout",
        "table-wraps",
        PLAIN,
        {"page_of": wrapping_at_256_pages},
        "block-table-wraps",
    ),
    fault(
        "packing/layout",
        "stale-value-page",
        PLAIN,
        {"value_page_of": third_page_for_fourth},
        "wrong-page",
    ),
    fault(
        "packing/layout",
        "kv-heads-interleaved",
        PLAIN,
        {"kv_head_of": lambda heads, kv_heads: heads % kv_heads},
        "kv-heads-interleaved",
    ),
    fault(
        "tail/shape",
        "mask-top-left",
        PLAIN,
        {"first_position": lambda queries, length: length - 1 if queries == 1 else 0},
        "mask-top-left",
    ),
    fault(
        "tail/shape",
        "sees-next-key",
        PLAIN,
        {"sees": lambda positions, keys: keys <= positions + 1},
        "sees-next-key",
    ),
    fault(
        "tail/shape",
        "last-page-read-whole",
        PLAIN,
        {"length_of": lambda length, page_size: length + -length % page_size},
        "last-page-read-whole",
        *READS_POISON,
    ),
    fault(
        "tail/shape",
        "full-last-page-dropped",
        PLAIN,
        {"length_of": lambda length, page: (length - 1) // page * page + length % page},
        "full-last-page-dropped",
    ),
    fault(
        "tail/shape",
        "stops-at-4096-keys",
        PLAIN,
        {"sees": lambda positions, keys: (keys <= positions) & (keys < 4096)},
        "later-keys-dropped",
    ),
    fault(
        "tail/shape",
        "window-one-too-wide",
        Tiled(**window_of(128)),
        window_of(129),
        "window=129",
        window=128,
    ),
    fault("nan/inf", "unmasked-values", PLAIN, {"loads_whole_pages": True}, "unused-slots-leak"),
    # As in a public kernel, which viewed a cache of bytes as the other kind of E4M3.
    fault(
        "format",
        "fnuz-read-as-fn",
        PLAIN,
        {"read": lambda codes: codes.view(FP8).float()},
        "cache-read-as-e4m3fn",
        format="e4m3fnuz",
    ),
    # As in a public kernel, whose weights could reach 2**12 while their sum kept all of that.
    fault(
        "overflow",
        "weights-saturate",
        Tiled(lag=4, offset=4),
        {"offset": 8},
        "weights-saturate",
        q_format="e4m3fn",
    ),
    fault(
        "accumulator",
        "sum-not-rescaled",
        PLAIN,
        {"rescales_sum": False},
        "late-maximum",
        "long-rows",
    ),
    fault("overflow", "maximum-starts-at-zero", PLAIN, {"first_maximum": 0.0}, "negative-scores"),
    fault("rounding", "weights-in-fp8", PLAIN, {"weight_dtype": FP8}, "weight_format=e4m3fn"),
    fault("rounding", "output-truncated", PLAIN, {"store": truncated}, "output-truncated"),
    fault("scale rule", "k-scale-for-v", PLAIN, {"scales": lambda k, v: (k, k)}, "other-scale"),
    fault(
        "scale rule",
        "v-scale-1-percent-off",
        PLAIN,
        {"scales": lambda k, v: (k, v * 1.01)},
        "gain-error",
        "bmm_1:gain=1.01",
    ),
    fault(
        "scale rule",
        "scores-2-percent-off",
        PLAIN,
        {"softmax_scale": lambda scale, head_dim: scale * 1.02},
        "score-gain",
    ),
    fault(
        "scale rule",
        "first-heads-scales",
        PLAIN,
        {"scales": lambda k, v: (k[:1], v[:1])},
        "first-heads-scale",
        scales="head",
    ),
    fault(
        "scale rule",
        "softcap-ignored",
        Tiled(softcap=50),
        {"softcap": None},
        "softcap-ignored",
        softcap=50,
    ),
    fault(
        "accumulator",
        "sink-in-every-split",
        SPLIT,
        {"sink_in_every_split": True},
        "sink-in-every-split",
        sinks=True,
    ),
    fault(
        "scale rule",
        "lse-in-base-2",
        replace(SPLIT, returns_lse=True),
        {"store_lse": lambda log2_sum: log2_sum},
        "lse=log2",
        lse="ln",
    ),
]
