"""The options of `attention/paged`: what is computed, where the keys lie, and what is rounded."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Annotated, Any, Self

import pydantic

from bitparity.conformance.core.options import (
    Flag,
    Options,
    choice,
    dtype_choice,
    dtype_name,
    read_by,
)
from bitparity.reference.base.arrays import DType
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.bounds.attention import EXP_ERRORS, Precision
from bitparity.reference.caches.record import CacheLayout
from bitparity.reference.caches.table import CACHE_LAYOUTS, cache_layout
from bitparity.reference.formats.table import FORMATS, get_format

ACTIVATION_DTYPES = ("float16", "bfloat16")
FP8_FORMATS = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
# Those of keys and values whose format is the user's choice, and FlashMLA's.
LAYOUTS = (*(name for name, each in CACHE_LAYOUTS.items() if not each.fixes_formats), "mla.656")
_UNQUANTIZED = ("input", "bf16", "fp16")
_WIDEST_WINDOW = 1 << 17


def _format_among(known: Collection[str]) -> pydantic.PlainValidator:
    def read(name: str, value: Any) -> str:
        by_dtype = {get_format(each).dtype_name: each for each in known if each in FORMATS}
        return one_of(name, by_dtype.get(dtype_name(value), value), known)

    return read_by(read)


def _window(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value, 1, _WIDEST_WINDOW)


def _softcap(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} is {value!r}; give a positive number, or leave it out.")
    return float(value)


def _lse(name: str, value: Any) -> str | None:
    return None if value is None else one_of(name, value, ("ln", "log2"))


class AttentionOptions(Options):
    """ "input" stands for the 16-bit type of `q` and `out`."""

    layout: Annotated[str, choice(LAYOUTS)] = "nhd"
    format: Annotated[str, _format_among((*_UNQUANTIZED, *FP8_FORMATS, "int8"))] = "e4m3fn"
    scales: Annotated[str, choice(("tensor", "head", "token"))] = "tensor"
    page_lists: Annotated[str, choice(("block_table", "indptr"))] = "block_table"
    q_format: Annotated[str, _format_among(("input", *FP8_FORMATS))] = "input"
    out_dtype: Annotated[str, dtype_choice(ACTIVATION_DTYPES)] = "bfloat16"

    causal: Flag = True
    window: Annotated[int | None, read_by(_window)] = None
    softcap: Annotated[float | None, read_by(_softcap)] = None
    sinks: Flag = False
    lse: Annotated[str | None, read_by(_lse)] = None
    sink_in_lse: Flag = True
    empty_rows: Flag = False
    empty_lse: Annotated[str, choice(("-inf", "inf"))] = "-inf"

    weight_format: Annotated[str, _format_among(("q", "input", "fp32", *FP8_FORMATS))] = "q"
    score_dtype: Annotated[str, choice(("float32", "input"))] = "float32"
    split_dtype: Annotated[str, choice(("float32", "input"))] = "float32"
    exp: Annotated[str, choice(EXP_ERRORS)] = "float32"
    normalize_weights: Flag = False
    v_scale_applied: Annotated[str, choice(("sum", "output"))] = "sum"

    @pydantic.model_validator(mode="after")
    def _require_fit(self) -> Self:
        if self.is_mla and self.scales != "tensor":
            raise InputError(f"scales is {self.scales!r}, but {self.layout} has one head.")
        if self.window and not self.causal:
            raise InputError("a window ends at the query's own position, so it needs causal=True.")
        return self

    def inapplicable(self) -> Collection[str]:
        applies = {
            "format": not self.is_packed,
            "scales": self.is_quantized and not self.is_packed,
            "out_dtype": self.q_format != "input",
            "sink_in_lse": self.sinks and self.lse,
            "empty_lse": self.empty_rows and self.lse,
            "v_scale_applied": self.scale_names,
        }
        return [name for name, holds in applies.items() if not holds]

    @property
    def is_mla(self) -> bool:
        """Whether the values are the first part of the keys."""
        return not cache_layout(self.layout).has_heads

    @property
    def is_quantized(self) -> bool:
        return self.format not in _UNQUANTIZED

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Those of `q` that go with the cache's."""
        is_free = self.is_quantized or self.format == "input"
        return ACTIVATION_DTYPES if is_free else (str(get_format(self.format).dtype),)

    @property
    def is_packed(self) -> bool:
        """Whether the layout has its own formats and scales."""
        return cache_layout(self.layout).fixes_formats

    @property
    def scale_names(self) -> tuple[str, ...]:
        """The cache's scales that are arguments of their own: the keys' first, the values' last."""
        if not self.is_quantized or self.scales == "token" or self.is_packed:
            return ()
        return ("kv_scale",) if self.is_mla else ("k_scale", "v_scale")

    def cache_layout(self, activations: DType) -> CacheLayout:
        format = activations if self.format == "input" else self.format
        return cache_layout(self.layout).holding(format, token_scales=self.scales == "token")

    def precision(self, activations: DType) -> Precision:
        output = get_format(activations)
        queries = output if self.q_format == "input" else get_format(self.q_format)
        named = {"q": queries, "input": output}
        return Precision(
            queries=queries,
            weights=named.get(self.weight_format) or get_format(self.weight_format),
            output=output,
            exp=self.exp,
            rounds_scores=self.score_dtype == "input",
            normalizes_weights=self.normalize_weights,
            rounds_splits=self.split_dtype == "input",
        )
