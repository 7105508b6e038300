"""Reading the options that the GEMM contracts share."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.options import dtype_name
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


def read_format(options: Options, name: str, default: str, known: Collection[str]) -> str:
    """One of `known`, by any name or dtype of its format."""

    def read(value: object) -> str:
        with suppress(InputError):
            format = get_format(value)
            value = format.name if format.name in known else format.dtype_name
        return one_of(name, dtype_name(value) if value not in known else value, known)

    return str(options.take(name, default, read))


def read_activation(options: Options) -> Epilogue:
    """The bias and the activation."""

    def read(value: object) -> str:
        if str(value).lower() in _GATED:
            raise InputError(
                f"activation is {value!r}, but a gated activation takes two products, and this "
                f"GEMM makes one; choose from: {', '.join(ACTIVATIONS)}."
            )
        return one_of("activation", value, ACTIVATIONS)

    return Epilogue(
        bias=options.flag("bias"),
        bias_applied=options.choice(
            "bias_applied", "before_rounding", ("before_rounding", "after_rounding")
        ),
        activation=options.take("activation", "identity", read),
        math=options.choice("math", "libm", TANH_ERRORS),
    )


def read_summation(
    options: Options, kind: str | None, block: int = 0, formats: tuple[Format, ...] = ()
) -> Summation:
    """`kind` is None for integers. `block` is the run of K after which a sum is scaled, if any."""
    scale_order = options.choice("scale_order", "any", SCALE_ORDERS)
    if kind is None:
        chosen = options.choice("accumulation", "exact", ("exact", "float32"))
        return Summation(accumulation=chosen, scale_order=scale_order)
    declared = options.take("accumulation", None, read_accumulation)
    interval = options.take("promote_every", None, _read_interval)
    dtypes = SPLIT_K_DTYPES if kind in ("fp8", "tf32") else (*SPLIT_K_DTYPES, "input")
    held = options.take(
        "split_k_dtype", "float32", lambda value: one_of("split_k_dtype", dtype_name(value), dtypes)
    )
    split_k = options.take("split_k", 1 if held == "float32" else "any", _read_split)
    summation = Summation(
        accumulation=Accumulation(**declared) if isinstance(declared, dict) else declared,
        promote_every=interval,
        split_k=None if split_k == "any" else split_k,
        split_k_tile=options.take(
            "split_k_tile", 128, lambda value: whole_number("split_k_tile", value, 1, _LONGEST)
        ),
        split_k_dtype=held,
        scale_order=scale_order,
        formats=formats,
    )
    summation.require_fit(kind, block)
    return summation


def read_accumulation(value: object) -> str | dict[str, Any] | None:
    """A name, or the fields in which a model differs from `Accumulation()`."""
    plain = Accumulation()
    if isinstance(value, Mapping):
        value = accumulation(plain, None, **{str(name): each for name, each in value.items()})
    if not isinstance(value, Accumulation):
        return None if value is None else one_of("accumulation", value, ACCUMULATIONS)
    if value in ACCUMULATIONS.get(value.name, {}).values():
        return value.name
    changed = asdict(replace(value, name=plain.name, evidence=plain.evidence, source=plain.source))
    return {name: each for name, each in changed.items() if each != getattr(plain, name)}


def _read_interval(value: object) -> int | None:
    return None if value is None else whole_number("promote_every", value, 0, _LONGEST) or None


def _read_split(value: object) -> int | str:
    return "any" if value == "any" else whole_number("split_k", value, 1, _LONGEST)
