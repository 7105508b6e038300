"""The options that the GEMM contracts share: experts, the epilogue, and how the kernel sums."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Annotated, Any

import pydantic

from bitparity.conformance.core.options import (
    Flag,
    Options,
    Padding,
    choice,
    default_after,
    dtype_choice,
    dtype_name,
    read_after,
    read_by,
    whole,
)
from bitparity.conformance.ops.gemm.sums.epilogue import ACTIVATIONS, Epilogue
from bitparity.conformance.ops.gemm.sums.problem import SCALE_ORDERS
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.reference.base.errors import InputError, one_of, whole_number
from bitparity.reference.bounds.activations import TANH_ERRORS
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.gemm.accumulations import ACCUMULATIONS, Accumulation, accumulation
from bitparity.reference.gemm.products import SPLIT_K_DTYPES

_GATED = ("geglu", "reglu", "siglu", "swiglu")
_LONGEST = 1 << 24


class ModelFields(dict[str, Any]):
    """Those in which a model differs from `Accumulation()`. It hashes, since a contract must."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def read_format(name: str, value: object, known: Collection[str]) -> str:
    """One of `known`, by any name or dtype of its format."""
    with suppress(InputError):
        format = get_format(value)
        value = format.name if format.name in known else format.dtype_name
    return one_of(name, dtype_name(value) if value not in known else value, known)


def format_choice(known: Collection[str]) -> pydantic.PlainValidator:
    return read_by(lambda name, value: read_format(name, value, known))


def read_accumulation(value: object) -> str | ModelFields | None:
    plain = Accumulation()
    if isinstance(value, Mapping):
        value = accumulation(plain, None, **{str(name): each for name, each in value.items()})
    if not isinstance(value, Accumulation):
        return None if value is None else one_of("accumulation", value, ACCUMULATIONS)
    if value in ACCUMULATIONS.get(value.name, {}).values():
        return value.name
    own = vars(value.unnamed()).items()
    return ModelFields({name: each for name, each in own if each != getattr(plain, name)})


def _read_sums(value: object, given: dict[str, Any]) -> str | ModelFields | None:
    if given["subject"] == "int8":
        return one_of("accumulation", value, ("exact", "float32"))
    return read_accumulation(value)


def _read_activation(name: str, value: object) -> str:
    if str(value).lower() in _GATED:
        raise InputError(
            f"activation is {value!r}, but a gated activation takes two products, and this "
            f"GEMM makes one; choose from: {', '.join(ACTIVATIONS)}."
        )
    return one_of(name, value, ACTIVATIONS)


def _read_interval(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value, 0, _LONGEST) or None


def _read_split(name: str, value: object) -> int | str:
    return "any" if value == "any" else whole_number(name, value, 1, _LONGEST)


def _read_grouping(name: str, value: object) -> bool | str:
    return value if isinstance(value, bool) else one_of(name, value, ("contiguous",))


class GemmOptions(Options):
    """A contract lists this before a model of its operands, whose options then come first."""

    experts: Annotated[bool | str, read_by(_read_grouping)] = False
    padding: Padding = "zero"
    bias: Flag = False
    bias_applied: Annotated[str, choice(("before_rounding", "after_rounding"))] = "before_rounding"
    activation: Annotated[str, read_by(_read_activation)] = "identity"
    math: Annotated[str, choice(TANH_ERRORS)] = "libm"
    scale_order: Annotated[str, choice(SCALE_ORDERS)] = "any"
    accumulation: Annotated[Any, read_after(_read_sums)] = default_after(
        lambda given: "exact" if given["subject"] == "int8" else None
    )
    promote_every: Annotated[int | None, read_by(_read_interval)] = None
    split_k_dtype: Annotated[str, dtype_choice((*SPLIT_K_DTYPES, "input"))] = "float32"
    split_k: Annotated[int | str, read_by(_read_split)] = default_after(
        lambda given: 1 if given["split_k_dtype"] == "float32" else "any"
    )
    split_k_tile: Annotated[int, whole(1, _LONGEST)] = 128

    def epilogue(self) -> Epilogue:
        shared = {field.name for field in fields(Epilogue)}
        return Epilogue(**{name: value for name, value in self if name in shared})

    def summation(
        self, kind: str | None, block: int = 0, formats: tuple[Format, ...] = ()
    ) -> Summation:
        """`kind` is None for integers. `block` is the run of K after which a sum is scaled."""
        declared = self.accumulation
        summation = Summation(
            accumulation=Accumulation(**declared) if isinstance(declared, dict) else declared,
            promote_every=self.promote_every,
            split_k=None if self.split_k == "any" else int(self.split_k),
            split_k_tile=self.split_k_tile,
            split_k_dtype=self.split_k_dtype,
            scale_order=self.scale_order,
            formats=formats,
        )
        if kind in ("fp8", "tf32"):
            one_of("split_k_dtype", self.split_k_dtype, SPLIT_K_DTYPES)
        if kind:
            summation.require_fit(kind, block)
        return summation
