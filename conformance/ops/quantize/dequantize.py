"""`dequantize/<recipe>`: codes and scales to values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.contract import Outputs, Section
from bitparity.conformance.core.legacy import Port, narrowed_codes
from bitparity.conformance.core.legacy_options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.inputs import codes as code_inputs
from bitparity.conformance.judging.display import code_line, value_line
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.cast.decode import narrowing_text
from bitparity.conformance.ops.quantize.block_scaled import BlockScaled
from bitparity.conformance.ops.quantize.staged import codes_of
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.formats.table import get_format
from bitparity.reference.recipes.blocking import Blocking
from bitparity.reference.recipes.quantized import Quantized, decoder_argument, dequantize
from bitparity.reference.recipes.quantizer import run_recipe
from bitparity.reference.recipes.record import OPEN_CASES
from bitparity.reports.model.record import Line

_SINGULAR = {"codes": "element", "scales": "scale", "zero_points": "zero point"}


@dataclass(frozen=True, kw_only=True)
class Dequantize(BlockScaled):
    out_dtype: str
    # Only the diagnosis changes this, to model a fault.
    narrowing: str = "nearest_even"

    takes_values: ClassVar[bool] = False

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        return BlockScaled.fields_from(subject, options) | {"out_dtype": options.out_dtype()}

    @property
    def rows_are_tokens(self) -> bool:
        return super().rows_are_tokens and self.scale_layout.keeps_rows

    @property
    def input_ports(self) -> tuple[Port, ...]:
        name = self.recipe.decoder_argument
        return (*self.stored_ports(), *([self.tensor_wide_port(name)] if name else []))

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("values", f"{self.out_dtype} {self.shape_text()}"),)

    def explain(self) -> list[Section]:
        arithmetic = [
            f"value = {self.recipe.decoder}",
            "element and scale are what their codes stand for, and scale_code is the stored byte.",
            "Each operation is float32, in the order written.",
        ]
        edges = [narrowing_text(self.out_dtype), "Any NaN equals any NaN."]
        if "zero_sign" in self.recipe.open_cases:
            edges.append(f"Left open: {OPEN_CASES['zero_sign']}.")
        return [
            ("Arithmetic", arithmetic),
            ("Edge rules", edges),
            *self.closing_sections(self.recipe.decoder),
        ]

    def from_values(self, x: Array) -> Inputs:
        x = self.admissible(x)
        scale = self.calibrated_scale(x) if self.recipe.tensor_scale else None
        dither = np.full(x.shape, 0.5) if self.recipe.rounding == "stochastic" else None
        q = run_recipe(x, self.recipe, scale, dither=dither)
        inputs = codes_of(q)
        if name := self.recipe.decoder_argument:
            inputs[name] = np.asarray(decoder_argument(q, self.recipe, name), np.float32)
        return inputs

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        name = self.recipe.decoder_argument
        for label, inputs in code_inputs.pairs(check, self.recipe, plan):
            if name is None:
                yield Case(label, inputs)
                continue
            for value in (1.0, 0.0123):
                wide = plan.per_expert(value, inputs["codes"].shape)
                yield Case(f"{label}, {name} {value}", inputs | {name: wide})

    def arguments(self, inputs: Inputs) -> tuple[Array | Shape, ...]:
        stored = self.stored(inputs["codes"].shape)
        return tuple(
            stored[port.name].write(inputs[port.name]) if port.name in stored else inputs[port.name]
            for port in self.input_ports
        )

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        given = super().inputs_from(arguments)
        shape = self.code_layout.unpacked_shape(given["codes"].shape)
        inputs = {
            name: stored.read(name, given[name])[0] for name, stored in self.stored(shape).items()
        }
        name = self.recipe.decoder_argument
        return inputs | (self.read_tensor_wide(name, given[name], shape) if name else {})

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {
            "values": Storage(get_format(self.out_dtype), inputs["codes"].shape, of_values=True)
        }

    def values(self, inputs: Inputs) -> Array:
        """In float32. A static recipe has no scales among its inputs."""
        return dequantize(Quantized(recipe=self.recipe, **{"scales": np.ones(())} | inputs))

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return {"values": narrowed_codes(self.values(inputs), self.out_dtype, self.narrowing)}

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        (values,) = super().compare(inputs, actual)
        if "zero_sign" not in self.recipe.open_cases:
            return [values]
        is_zero = values_of(values.format, values.expected) == 0
        wrong = np.where(is_zero, values_of(values.format, values.actual) != 0, values.wrong)
        return [replace(values, wrong=wrong, open=int(np.count_nonzero(is_zero)))]

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        cell = Blocking.of(self.recipe, inputs["codes"].shape).cell
        block = tuple(i // extent for i, extent in zip(index, cell, strict=True))
        lines = [
            code_line(
                _SINGULAR[name], stored.format, inputs[name][index if name == "codes" else block]
            )
            for name, stored in self.stored(inputs["codes"].shape).items()
        ]
        if name := self.recipe.decoder_argument:
            lines.append(value_line(name, inputs[name][index[:-2]]))
        return lines
