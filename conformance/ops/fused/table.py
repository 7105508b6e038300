"""The fused operations by name."""

from collections.abc import Callable
from typing import Any

from bitparity.conformance.core.legacy import Contract
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.ops.fused.backward import Backward
from bitparity.conformance.ops.fused.cast import FusedCast
from bitparity.conformance.ops.fused.choices import format_option
from bitparity.conformance.ops.fused.forward import Forward
from bitparity.conformance.ops.fused.of_codes import CastBack, Transpose
from bitparity.conformance.ops.fused.quantizing import Quantizing
from bitparity.conformance.ops.fused.steps import DGelu, Gelu, Identity, Normalise, SiluMul, Step

Fields = Callable[[Options], dict[str, Any]]
MakeStep = Callable[[Options], Step]


def _step(kind: type[Step], **fixed: Any) -> MakeStep:
    return lambda options: kind(**kind.fields_from(options), **fixed)


def _norm(centred: bool) -> MakeStep:
    return lambda options: Normalise(**Normalise.fields_from(options, centred))


def _forward(step: MakeStep, **shape: bool) -> tuple[type[Contract], Fields]:
    return Forward, lambda options: Forward.fields_from(step(options), options, **shape)


def _backward(centred: bool) -> tuple[type[Contract], Fields]:
    return Backward, lambda options: Backward.fields_from(options, centred)


def _quantizing(step: MakeStep) -> tuple[type[Contract], Fields]:
    return Quantizing, lambda options: Quantizing.fields_from(step(options), options)


OPERATIONS: dict[str, tuple[type[Contract], Fields]] = {
    "cast": (FusedCast, lambda options: {"format": format_option(options)}),
    "cast_back": (CastBack, lambda o: {"format": format_option(o), "out_dtype": o.out_dtype()}),
    "transpose": (Transpose, lambda options: {"format": format_option(options)}),
    "cast_transpose": _forward(_step(Identity), transposes=True),
    "cast_transpose_dbias": _forward(_step(Identity, name="dy"), transposes=True, with_dbias=True),
    "cast_transpose_dbias_dgelu": _forward(_step(DGelu), transposes=True, with_dbias=True),
    "gelu": _forward(_step(Gelu)),
    "layernorm": _forward(_norm(centred=True)),
    "layernorm_plain": _forward(_norm(centred=True), plain=True),
    "layernorm_backward": _backward(centred=True),
    "rmsnorm": _forward(_norm(centred=False)),
    "rmsnorm_plain": _forward(_norm(centred=False), plain=True),
    "rmsnorm_backward": _backward(centred=False),
    "rmsnorm_quantize": _quantizing(_norm(centred=False)),
    "silu_mul_quantize": _quantizing(_step(SiluMul)),
}


def fused_fields(subject: str, options: Options) -> dict[str, Any]:
    return OPERATIONS[subject][1](options)


def fused_contract(name: str, **fields: Any) -> Contract:
    return OPERATIONS[name.removeprefix("fused/")][0](name=name, **fields)
