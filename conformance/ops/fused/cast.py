"""`fused/cast`: TransformerEngine's scaled FP8 cast with a running amax."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.contract import Section
from bitparity.conformance.core.legacy import Contract, Port
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator, narrow
from bitparity.conformance.core.storage import Storage
from bitparity.conformance.inputs import elementwise
from bitparity.conformance.inputs.amaxes import earlier_amax
from bitparity.conformance.judging.display import place_on_grid, value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.fused import sentences
from bitparity.reference.base.arrays import Array, DType, Shape, bits_of
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.arithmetic import evaluate
from bitparity.reference.recipes.quantized import as_tensor_wide
from bitparity.reference.recipes.scaled_cast import scaled_cast
from bitparity.reports.model.record import Line


@dataclass(frozen=True, kw_only=True)
class FusedCast(Contract):
    """No `Forward`: it takes any rank, and `scaled_cast` judges it twice as fast as intervals."""

    format: Format
    # Only the diagnosis changes these, to model a fault.
    rounding: str = "nearest_even"
    overflow: str = "saturate"
    amax_of: str | None = None

    elementwise: ClassVar[bool] = True

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return (
            Port("x", "values of any shape"),
            Port("scale", "0-d float32"),
            Port("amax", "0-d float32"),
        )

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (
            Port("codes", wording.stored_text(self.format, "of x's shape")),
            Port("amax", "0-d float32, the running value; a kernel may update it in place"),
            Port("scale_inv", "0-d float32"),
        )

    def explain(self) -> list[Section]:
        arithmetic = [
            "codes     = x * scale in float32, rounded to nearest, ties to even",
            "amax      = max(amax, |x|), taken before scaling",
            "scale_inv = 1 / scale",
            wording.format_facts(self.format),
        ]
        return [
            ("Arithmetic", arithmetic),
            (
                "Edge rules",
                ["Overflow and infinities saturate.", "amax ignores NaN and keeps inf."],
            ),
            *sentences.source("util/vectorized_pointwise.h"),
        ]

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return 2.0**-14, 2.0**14

    def from_values(self, x: Array) -> Inputs:
        earlier = earlier_amax(x)
        return _inputs(x, self.format.max_value / earlier, earlier)

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        for scale, amax in ((1.0, 0.0), (3.3, 2.0**20)):
            for label, x in elementwise.CASES[check](self.format, plan, scale):
                yield Case(f"{label}, scale {scale}", _inputs(x, scale, amax))
        if check == "boundaries":
            noise = fixed_generator().uniform(-1, 1, plan.matrix_of(np.zeros(1)).shape)
            last = noise.size - 1
            for position in (0, 1, 7, 31, 255, 256 * 8 - 1, last // 2, last):
                x = noise.copy()
                x.flat[position] = -3.3
                yield Case(f"amax at element {position}", _inputs(narrow(x, plan.dtype), 64.0, 0.5))

    def inputs_from(self, arguments: Sequence[Any]) -> Inputs:
        inputs = super().inputs_from(arguments)
        return inputs | {name: as_tensor_wide(name, inputs[name], ()) for name in ("scale", "amax")}

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        scalar = Storage(get_format("fp32"), (), of_values=True)
        return {
            "codes": Storage(self.format, inputs["x"].shape),
            "amax": scalar,
            "scale_inv": scalar,
        }

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        codes, amax, scale_inv = scaled_cast(
            *(inputs[name] for name in ("x", "scale", "amax")),
            format=self.format,
            rounding=self.rounding,
            overflow=self.overflow,
        )
        if self.amax_of is not None:
            seen = evaluate(self.amax_of, inputs | {"x": inputs["x"].astype(np.float32)})
            amax = scaled_cast(seen, inputs["scale"], inputs["amax"])[1]
        return {"codes": codes, "amax": bits_of(amax), "scale_inv": bits_of(scale_inv)}

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        scale = value_line("scale", inputs["scale"])
        if output != "codes":
            return [scale, value_line("running amax", inputs["amax"])]
        with np.errstate(all="ignore"):
            scaled = inputs["x"][index].astype(np.float32) * inputs["scale"]
        place = place_on_grid(scaled, self.format)
        return [value_line("input", inputs["x"][index]), scale, value_line("scaled", scaled, place)]


def _inputs(x: Array, scale: float, amax: float) -> Inputs:
    return {"x": x, "scale": np.asarray(scale, np.float32), "amax": np.asarray(amax, np.float32)}
