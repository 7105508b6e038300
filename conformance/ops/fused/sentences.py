"""What `explain` says about the fused contracts."""

from collections.abc import Collection

from bitparity.conformance.core.contract import Section
from bitparity.conformance.ops.fused.steps import (
    Activation,
    DGelu,
    Gelu,
    Identity,
    Normalise,
    SiluMul,
    Step,
)
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.bounds.norms import Norm

IN_FLOAT32 = "Each operation is float32; a multiply and an add may be fused."
EXACT_SUMS = "A column's sum may be in any order, and is exact where no order would round."

_SOURCES: dict[type[Step], str] = {
    Identity: "transpose/rtc/cast_transpose_fusion.cu",
    Gelu: "util/math.h",
    DGelu: "util/math.h",
    SiluMul: "util/math.h",
    Normalise: "normalization/",
}


def source(path: str) -> list[Section]:
    return [
        ("Source", [f"NVIDIA/TransformerEngine transformer_engine/common/{path} @d0067d0"]),
        ("Evidence", [Evidence.SOURCE]),
    ]


def origin(step: Step) -> list[Section]:
    return source(_SOURCES[type(step)])


def edge_rules(step: Step) -> list[str]:
    if isinstance(step, Normalise):
        return [
            "A NaN makes its whole row NaN.",
            "The statistics of a row are free if it holds inf, or its squares overflow.",
        ]
    return ["-inf gives NaN, as -inf * 0."] if isinstance(step, Activation) else []


def row_sums(norm: Norm) -> str:
    order = f"up to {norm.chain} additions in a chain" if norm.chain else "any order"
    return f"Interval: a row's sums may take {order}."


def acceptance(step: Step, outputs: Collection[str]) -> list[str]:
    lines = ["The codes and amax are exact."] * (not step.adds_bits)
    if isinstance(step, Activation):
        error = "2 ulp" if step.math == "libm" else "2**-11 of its value"
        lines.append(f"Interval: tanh or exp may be off by {error}, and is exact once saturated.")
    if isinstance(step, Normalise):
        lines += [row_sums(step.norm), "The variance may be by two passes or by Welford's method."]
    if "rsigma" in outputs:
        lines.append("Statistics are judged first, then the rest given the kernel's own.")
    if "transposed" in outputs:
        lines.append("The transposed copy equals the kernel's own codes.")
    return lines + [EXACT_SUMS] * ("dbias" in outputs)
