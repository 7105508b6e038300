"""`dequantize/<recipe>`: codes and scales to values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed, any_zero
from bitparity.conformance.core.contract import Section
from bitparity.conformance.core.options import DTypeName
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator, repeated, thinned
from bitparity.conformance.core.ports import FLOAT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.core.suspect import Clues, Suspect, measured_suspects, suspects_for
from bitparity.conformance.inputs.codes import LABELS, codes_for
from bitparity.conformance.inputs.far_scales import far_values
from bitparity.conformance.judging.display import code_line, value_line
from bitparity.conformance.judging.solving import Solved, Unknown, solved_suspects
from bitparity.conformance.ops.cast.contracts import narrowed, narrowing_text
from bitparity.conformance.ops.quantize.block_scaled import (
    LAYOUT_OPTIONS,
    MATRIX,
    BlockScaled,
    RecipeOptions,
    calibrated_scale,
)
from bitparity.conformance.ops.quantize.cases import arrange, block_size, in_blocks
from bitparity.conformance.ops.quantize.formula_edits import Formulas
from bitparity.conformance.ops.quantize.stages import codes_of
from bitparity.conformance.ops.suspects import (
    convention,
    misread,
    other_contract,
    other_layouts,
    tensor_wide_suspects,
)
from bitparity.reference.base.arrays import Array, Shape, bits_of
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.formulas import substituted
from bitparity.reference.recipes.quantized import Quantized, decoder_argument, dequantize
from bitparity.reference.recipes.quantizer import run_recipe
from bitparity.reference.recipes.record import OPEN_CASES, Recipe
from bitparity.reference.recipes.table import RECIPES
from bitparity.reports.model.record import Line

_SINGULAR = {"codes": "element", "scales": "scale", "zero_points": "zero point"}
_SCALES_AT_MOST = 256


class DequantizeOptions(RecipeOptions):
    out_dtype: DTypeName = "float32"


@operation("dequantize", RECIPES)
@dataclass(frozen=True, kw_only=True)
class Dequantize(BlockScaled):
    options: DequantizeOptions

    # How a float32 result is rounded to `out_dtype`.
    narrowing = "nearest_even"

    @cached_property
    def signature(self) -> Signature:
        name = self.recipe.decoder_argument
        return Signature(
            dims=self.dims,
            inputs=(*self.stored_ports(), *([Port(name, (), FLOAT32)] if name else [])),
            outputs=(Port("values", MATRIX, get_format(self.options.out_dtype)),),
            rows_are_tokens=self.rows_are_tokens and self.scale_layout.keeps_rows,
        ).for_experts(self.options.experts)

    def explain(self) -> list[Section]:
        arithmetic = [
            f"value = {self.recipe.decoder}",
            "element and scale are what their codes stand for, and scale_code is the stored byte.",
            "Each operation is float32, in the order written.",
        ]
        edges = [narrowing_text(self.options.out_dtype), "Any NaN equals any NaN."]
        if "zero_sign" in self.recipe.open_cases:
            edges.append(f"Left open: {OPEN_CASES['zero_sign']}.")
        return [
            ("Arithmetic", arithmetic),
            ("Edge rules", edges),
            *self.closing_sections(self.recipe.decoder),
        ]

    def from_values(self, x: Array) -> Inputs:
        x = self.admissible(x)
        scale = calibrated_scale(x, self.recipe) if self.recipe.tensor_scale else None
        dither = np.full(x.shape, 0.5) if self.recipe.rounding == "stochastic" else None
        q = run_recipe(x, self.recipe, scale, dither=dither)
        inputs = codes_of(q)
        if name := self.recipe.decoder_argument:
            inputs[name] = np.asarray(decoder_argument(q, self.recipe, name), np.float32)
        return inputs

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        name = self.recipe.decoder_argument
        for label, inputs in _pairs(check, self.recipe, plan):
            if name is None:
                yield Case(label, inputs)
                continue
            for value in (1.0, 0.0123):
                wide = plan.per_expert(value, inputs["codes"].shape)
                yield Case(f"{label}, {name} {value}", inputs | {name: wide})
        for label, x in far_values(check, plan, get_format(self.options.out_dtype)) if name else ():
            yield Case(label, self.from_values(x))

    def values(self, inputs: Inputs) -> Array:
        """In float32. A static recipe has no scales among its inputs."""
        return dequantize(Quantized(recipe=self.recipe, **{"scales": np.ones(())} | inputs))

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        allowed = narrowed(self.values(inputs), self.options.out_dtype, self.narrowing)
        if "zero_sign" in self.recipe.open_cases:
            allowed = allowed.also(any_zero(allowed.format, allowed.expected), any_zero)
        yield allowed

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        cell = Blocking.of(self.recipe, inputs["codes"].shape).cell
        block = tuple(np.floor_divide(index, cell))
        lines = [
            code_line(_SINGULAR[name], format, inputs[name][index if name == "codes" else block])
            for name, format in self.recipe.stored_formats.items()
        ]
        if name := self.recipe.decoder_argument:
            lines.append(value_line(name, inputs[name][index[:-2]]))
        return lines


def _finite_codes(format: Format, plan: Plan) -> Array:
    return np.concatenate([codes_for(part, format, plan) for part in ("tiny", "boundaries")])


def _pairs(check: str, recipe: Recipe, plan: Plan) -> Iterator[tuple[str, Inputs]]:
    """Each chosen element code under each chosen scale."""
    element, scale = recipe.element_type, recipe.scale_type
    if recipe.static:
        if (chosen := codes_for(check, element, plan)).size:
            yield f"elements: {LABELS[check]}", {"codes": plan.matrix_of(chosen)}
        return
    finite = _finite_codes(element, plan)
    scales = codes_for(check, scale, plan)
    if check != "exhaustive" and "peak" not in recipe.quantizer_names:
        # Only a scale that comes from a signed peak can be negative.
        scales = scales[bits_of(scales) & scale.sign_bit == 0]
    elements = codes_for(check, element, plan) if check == "exhaustive" else finite
    # A whole-tensor scale takes a call of its own.
    for part in thinned(scales, 4)[:, None] if recipe.block == "tensor" else [scales]:
        yield f"scales: {LABELS[check]}", _under_each(elements, part, recipe, plan)
    if check == "nonfinite" and (special := codes_for(check, element, plan)).size:
        ordinary = thinned(codes_for("boundaries", scale, plan), 8)
        yield f"elements: {LABELS[check]}", _under_each(special, ordinary, recipe, plan)


def _under_each(elements: Array, scales: Array, recipe: Recipe, plan: Plan) -> Inputs:
    blocks = in_blocks(elements, block_size(recipe, plan))
    most = min(_SCALES_AT_MOST, max(4, 4 * plan.profile.case_elements // blocks.size))
    scales = thinned(scales, most)
    codes = arrange(np.tile(blocks, (len(scales), 1)), recipe, plan)
    grid = Blocking.of(recipe, codes.shape).grid
    inputs = {"codes": codes, "scales": repeated(np.repeat(scales, len(blocks)), grid)}
    if recipe.zero_point_format:
        offsets = _finite_codes(get_format(recipe.zero_point_format), plan)
        inputs["zero_points"] = fixed_generator().choice(offsets, grid)
    return inputs


class _Truncating(Dequantize):
    narrowing = "toward_zero"


@suspects_for.register
def _suspects(contract: Dequantize) -> Iterator[Suspect]:
    recipe, decoder, signature = contract.recipe, contract.recipe.decoder, contract.signature

    for port in signature.inputs:

        def stored(inputs: Inputs, port: Port = port) -> Storage:
            return port.storage(signature.sizes(signature.shape_of(inputs)), inputs["codes"].dtype)

        if (option := LAYOUT_OPTIONS.get(port.name)) and port.layout and port.format:
            for layout in other_layouts(port.layout, port.format, option):
                text = f"it reads the {port.name} as {layout.name}"
                suspect = convention(option, layout.name, text, contract)
                yield replace(suspect, prepare=misread(port.name, stored, layout))
    seen = {decoder}
    for other in contract.siblings():
        if other.decoder not in seen and other.decoder_argument == recipe.decoder_argument:
            seen.add(other.decoder)
            text = f"it decodes as {other.name} does, {other.decoder}"
            changed = contract.following(other)
            yield other_contract(f"dequantize/{other.name}", "recipe", text, changed)
    if recipe.decoder_argument:
        yield from tensor_wide_suspects(contract, recipe.decoder_argument)
    text = f"the result is truncated to {contract.options.out_dtype}, not rounded"
    truncating = _Truncating(name=contract.name, options=contract.options, recipe=recipe)
    yield Suspect("result-truncated", "narrowing", text, truncating)


@measured_suspects.register
def _in_the_decoder(contract: Dequantize, clues: Clues) -> Iterator[Suspect]:
    def with_gain(gain: Solved) -> Suspect:
        decoder = substituted(contract.recipe.decoder, "element", f"(element * {gain.value!r})")
        text = f"every value is {gain.words} times the right one"
        return Suspect(f"gain={gain.spelt}", "decoder", text, contract.with_fields(decoder=decoder))

    formulas = Formulas(contract, ("decoder",))
    yield from formulas.suspects(clues)
    yield from solved_suspects(clues, [Unknown(1.0, with_gain), *formulas.unknowns()])
