"""`scale/<rule>` for the rules that look at a whole tensor: `(x) -> scale`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from bitparity.conformance.core.comparison import Comparison
from bitparity.conformance.core.contract import EDGE_CHECKS, Contract, Outputs, Section
from bitparity.conformance.core.options import Options
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator, narrow
from bitparity.conformance.core.storage import Port, Storage
from bitparity.conformance.inputs.amaxes import amaxes_for
from bitparity.conformance.judging.display import value_line
from bitparity.conformance.ops import wording
from bitparity.reference import graphcore, te
from bitparity.reference.base.arrays import Array, DType, Shape, bits_of, round_up
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.tensor_scale_rules import as_epsilon, float8
from bitparity.reports.model.record import Line

GRAPHCORE_DTYPES = ("float32", "float16")
POPXL_SOURCE = "graphcore/popart python/popxl/python_files/fp8_utils.py @d2f20d7"

_INT32 = Format(name="int32", bits=32, kind="integer", source="two's complement")


def graphcore_format(options: Options) -> Format:
    return get_format(options.take("format", "e4m3fnuz", lambda value: float8(value).name))


@dataclass(frozen=True, kw_only=True)
class _OfTensor(Contract):
    format: Format

    elementwise: ClassVar[bool] = True

    @property
    def value_checks(self) -> tuple[str, ...]:
        return EDGE_CHECKS

    @property
    def rows_are_independent(self) -> bool:
        return False

    @property
    def input_ports(self) -> tuple[Port, ...]:
        return (Port("x", "values of any shape"),)

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return (2.0**-12, 2.0**14) if dtype == np.float16 else (2.0**-40, 2.0**40)

    def from_values(self, x: Array) -> Inputs:
        return {"x": x}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        # A call gives one number, so there are many small ones.
        shape = round_up(16, plan.grain[0]), round_up(128, plan.grain[1])
        noise = fixed_generator().uniform(-0.9, 0.9, shape)
        for number, amax in enumerate(amaxes_for(check, self.format.max_value, plan.dtype)):
            x = narrow(noise * (float(amax) if check != "nonfinite" else 1), plan.dtype)
            x.flat[number * 997 % x.size] = -amax if number % 2 else amax
            yield Case(f"amax {float(amax):g}" if amax else "all zeros", {"x": x})
        if check == "boundaries":
            x = narrow(fixed_generator().uniform(-1, 1, plan.plain_shape()), plan.dtype)
            for position in (0, 31, 255, x.size // 2, x.size - 1):
                moved = x.copy()
                moved.flat[position] = -3000
                yield Case(f"amax at element {position}", {"x": moved})

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return [value_line("amax", np.asarray(te.tensor_amax(inputs["x"])))]


@dataclass(frozen=True, kw_only=True)
class CurrentScale(_OfTensor):
    epsilon: float
    power_of_two: bool

    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        return {
            "format": options.fp8_format(),
            "epsilon": options.take("epsilon", 0.0, as_epsilon),
            "power_of_two": options.flag("power_of_two"),
        }

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("scale", "0-d float32, by which a cast multiplies"),)

    def explain(self) -> list[Section]:
        rule = "scale = min(format_max / max(amax, epsilon), float32_max)"
        rounded = ", rounded down to a power of two" if self.power_of_two else ""
        source = (
            "NVIDIA/TransformerEngine transformer_engine/common/recipe/recipe_common.cuh @d0067d0"
        )
        return [
            ("Arithmetic", [rule + rounded, wording.format_facts(self.format)]),
            ("Edge rules", ["amax ignores NaN.", "A divisor of 0 or inf gives a scale of 1."]),
            ("Source", [source]),
            ("Evidence", [Evidence.SOURCE]),
        ]

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {"scale": Storage(get_format("fp32"), (), of_values=True)}

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        scale = te.current_scale(
            inputs["x"], format=self.format, epsilon=self.epsilon, power_of_two=self.power_of_two
        )
        return {"scale": bits_of(scale)}


@dataclass(frozen=True, kw_only=True)
class _Log2Scale(_OfTensor):
    @staticmethod
    def fields_from(subject: str, options: Options) -> dict[str, Any]:
        return {"format": graphcore_format(options)}

    @property
    def dtypes(self) -> tuple[str, ...]:
        return GRAPHCORE_DTYPES

    @property
    def output_ports(self) -> tuple[Port, ...]:
        return (Port("log2_scale", "0-d int32, from -31 to 31"),)

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        return {"log2_scale": Storage(_INT32, ())}


@dataclass(frozen=True, kw_only=True)
class AmaxScale(_Log2Scale):
    def explain(self) -> list[Section]:
        rule = "log2_scale = floor(log2(format_max / amax)) in exact arithmetic, within +-31"
        edge = "For all zeros, or with NaN or inf, PopXL's is undefined: any in that range passes."
        return [
            ("Arithmetic", [rule, wording.format_facts(self.format)]),
            ("Edge rules", [edge]),
            ("Source", ["graphcore/popxl-addons popxl_addons/ops/fp8_amax_scale.py @7499fca"]),
            ("Evidence", [Evidence.SOURCE]),
        ]

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return {"log2_scale": np.asarray(graphcore.amax_scale(inputs["x"], self.format), np.int32)}

    def compare(self, inputs: Inputs, actual: Outputs) -> list[Comparison]:
        (exact,), x = super().compare(inputs, actual), inputs["x"]
        if np.isfinite(x).all() and x.any():
            return [exact]
        beyond = np.abs(exact.actual.astype(np.int64)) > graphcore.CHOSEN_AT_MOST
        return [replace(exact, wrong=np.asarray(beyond), open=1)]


@dataclass(frozen=True, kw_only=True)
class MseScale(_Log2Scale):
    def explain(self) -> list[Section]:
        arithmetic = [
            "p[E] is the share of elements with floor(log2 |x|) = E, for E from -126 to 126.",
            "The format spans the exponents lo to lo + span - 1, subnormals included.",
            "For each b from -31 to 31, the cost is a float64 sum in rising E from 2**-254, of",
            "4**E * p[E] below lo + b,",
            "4**(E - dropped mantissa bits) * p[E] below lo + b + span,",
            "(2**(b + span - 96) - 2**E)**2 * p[E] from there on.",
            "log2_scale = -b for the middle b of least cost, the upper one if there are two.",
            wording.format_facts(self.format),
        ]
        oddities = [
            "Nothing is cast: every b that covers the data ties, so the data is centred.",
            "The clipping level in the last term lies far below the format's maximum.",
        ]
        return [
            ("Arithmetic", arithmetic),
            ("Edge rules", ["Smaller values cost nothing; inf has E = 126 and NaN has E = -1."]),
            ("Oddities", oddities),
            ("Source", [POPXL_SOURCE]),
            ("Evidence", [Evidence.REAL_CODE]),
        ]

    def expected(self, inputs: Inputs) -> dict[str, Array]:
        return {"log2_scale": np.asarray(graphcore.mse_scale(inputs["x"], self.format), np.int32)}
