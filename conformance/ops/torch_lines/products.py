"""The lines of the GEMMs."""

from collections.abc import Iterator

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Part, torch_lines, torch_parts
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.block_scaled import BlockScaledGemm
from bitparity.conformance.ops.gemm.scaled import ScaledGemm
from bitparity.conformance.ops.gemm.weight_only import WeightOnlyGemm
from bitparity.conformance.ops.torch_lines.words import ACTIVATED, cast, values_in


@torch_parts.register
def _spread(contract: Gemm, inputs: Inputs) -> Iterator[Part]:
    """A block's scale stands at each of its elements."""
    signature, values = contract.signature, values_in(contract, inputs)
    for dim, size in enumerate(signature.shape_of(inputs)):
        for name, (at, axis) in signature.along(dim).items():
            if axis.per > 1:
                values[name] = values[name].take([n // axis.per for n in range(size)], at)
    yield Part((), values)


def _with_epilogue(contract: Gemm, lines: list[str], scales: list[str]) -> list[str]:
    """`lines` give `sums`, which `scales` multiply."""
    epilogue, signature = contract.epilogue, contract.signature
    if signature.experts or epilogue.gradient:
        return []
    output = signature.outputs[0]
    turned = (f"{n}.T" if n[0] == "b" and signature.port(n).dims else n for n in scales)
    lines = [*lines, f"scaled = {' * '.join(['sums', *turned])}"]
    value = "scaled"
    for name in ("bias",) * epilogue.bias + ("c",) * epilogue.accumulate:
        lines.append(f"with_{name} = {value} + {name}.float()")
        value = f"with_{name}"
    if epilogue.activation != "identity":
        if epilogue.activation not in ACTIVATED:
            return []
        lines.append(f"activated = {ACTIVATED[epilogue.activation].format(value)}")
        value = "activated"
    if "d_scale" in signature.input_names:
        value = f"({value} * d_scale)"
    rounded = f"{value}.to(x.dtype)" if output.like else cast(value, epilogue.format)
    return [*lines, f"{output.name} = {rounded}"]


@torch_lines.register
def _of_scaled(contract: ScaledGemm) -> list[str]:
    names, lines = contract.signature.input_names, []
    for name in (name for name in "ab" if f"{name}_zero_point" in names):
        lines.append(f"{name} = {name} - {name}_zero_point")
    scales = [name for name in names if name in ("a_scale", "b_scale")]
    return _with_epilogue(contract, [*lines, "sums = a @ b.T"], scales)


@torch_lines.register
def _of_block_scaled(contract: BlockScaledGemm) -> list[str]:
    scaled = (name for name, blocks in (("a", contract.a), ("b", contract.b)) if blocks.scale)
    lines = [f"{name} = {name} * {name}_scale" for name in scaled]
    outer = list(contract.outer_scales.values())
    return _with_epilogue(contract, [*lines, "sums = a @ b.T"], outer)


@torch_lines.register
def _of_weight_only(contract: WeightOnlyGemm) -> list[str]:
    options = contract.options
    zero = "zero_points" if options.zero_points == "integer" else contract.centre
    weight = f"{f'(weight - {zero})' if zero else 'weight'} * scales.float()"
    if options.zero_points == "float":
        weight += " + zero_points.float()"
    if options.scale_applied.startswith("weights"):
        weight = f"({weight}).to(x.dtype).float()"
    return _with_epilogue(contract, [f"w = {weight}", "sums = x.float() @ w"], [])
