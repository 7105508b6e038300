"""`scale/<rule>` for the rules that look at a whole tensor: `(x) -> scale`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import EDGE_CHECKS, EVERYTHING, Contract, Section
from bitparity.conformance.core.options import Flag, Fp8Name, Options, read_by
from bitparity.conformance.core.plan import (
    Case,
    Inputs,
    Plan,
    fixed_generator,
    narrow,
    with_element,
)
from bitparity.conformance.core.ports import ANY_SHAPE, FLOAT32, INT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.signature import Signature
from bitparity.conformance.core.suspect import Suspect, suspects_for
from bitparity.conformance.inputs.amaxes import amaxes_for
from bitparity.conformance.judging.display import value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.scale.suspects import other_options
from bitparity.conformance.ops.suspects import input_suspects
from bitparity.reference import graphcore, te
from bitparity.reference.base.arrays import Array, DType, Shape, round_up
from bitparity.reference.base.evidence import Evidence
from bitparity.reference.formats.table import Format, get_format
from bitparity.reference.recipes.table import RECIPES
from bitparity.reference.recipes.tensor_scale_rules import as_epsilon, float8
from bitparity.reports.model.record import Line

GRAPHCORE_DTYPES = ("float32", "float16")
POPXL_SOURCE = "graphcore/popart python/popxl/python_files/fp8_utils.py @d2f20d7"


class CurrentOptions(Options):
    format: Fp8Name = "e4m3fn"
    epsilon: Annotated[float, read_by(lambda name, value: as_epsilon(value))] = 0.0
    power_of_two: Flag = False


class GraphcoreOptions(Options):
    format: Annotated[str, read_by(lambda name, value: float8(value).name)] = "e4m3fnuz"


@dataclass(frozen=True, kw_only=True)
class TensorScale(Contract):
    options: CurrentOptions | GraphcoreOptions

    value_checks = EDGE_CHECKS
    reach = replace(EVERYTHING, can_repeat_rows=True)

    @property
    def format(self) -> Format:
        return get_format(self.options.format)

    def magnitudes(self, dtype: DType) -> tuple[float, float]:
        return (2.0**-12, 2.0**14) if dtype == np.float16 else (2.0**-40, 2.0**40)

    def from_values(self, x: Array) -> Inputs:
        return {"x": x}

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        # A call gives one number, so there are many small ones.
        shape = round_up(16, plan.shape_multiple[0]), round_up(128, plan.shape_multiple[1])
        noise = fixed_generator().uniform(-0.9, 0.9, shape)
        for number, amax in enumerate(amaxes_for(check, self.format.max_value, plan.dtype)):
            x = narrow(noise * (float(amax) if check != "nonfinite" else 1), plan.dtype)
            x.flat[number * 997 % x.size] = -amax if number % 2 else amax
            yield Case(f"amax {float(amax):g}" if amax else "all zeros", {"x": x})
        if check == "boundaries":
            x = narrow(fixed_generator().uniform(-1, 1, plan.plain_shape()), plan.dtype)
            for position in (0, 31, 255, x.size // 2, x.size - 1):
                yield Case(f"amax at element {position}", {"x": with_element(x, position, -3000)})

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        return [value_line("amax", np.asarray(te.tensor_amax(inputs["x"])))]


@operation("scale", ["current.te"])
@dataclass(frozen=True, kw_only=True)
class CurrentScale(TensorScale):
    options: CurrentOptions

    signature = Signature(
        inputs=(Port("x", ANY_SHAPE),),
        outputs=(Port("scale", (), FLOAT32, "by which a cast multiplies"),),
    )

    def explain(self) -> list[Section]:
        rule = "scale = min(format_max / max(amax, epsilon), float32_max)"
        rounded = ", rounded down to a power of two" if self.options.power_of_two else ""
        return wording.explanation(
            [rule + rounded, wording.format_facts(self.format)],
            ["amax ignores NaN.", "A divisor of 0 or inf gives a scale of 1."],
            oddities=[
                "TransformerEngine's kernel for master weights takes a subnormal amax for 0."
            ],
            source=RECIPES["fp8_tensor.te"].source,
            evidence=Evidence.HARDWARE,
        )

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        scale = te.current_scale(inputs["x"], **self.options.values())
        yield Allowed.exactly("scale", FLOAT32, scale)


@dataclass(frozen=True, kw_only=True)
class Log2Scale(TensorScale):
    options: GraphcoreOptions

    signature = Signature(
        inputs=(Port("x", ANY_SHAPE),),
        outputs=(Port("log2_scale", (), INT32, "from -31 to 31"),),
        dtypes=GRAPHCORE_DTYPES,
    )


@operation("scale", ["amax.graphcore"])
class AmaxScale(Log2Scale):
    def explain(self) -> list[Section]:
        rule = "log2_scale = floor(log2(format_max / amax)) in exact arithmetic, within +-31"
        edge = "For all zeros, or with NaN or inf, PopXL's is undefined: any in that range passes."
        source = "graphcore/popxl-addons popxl_addons/ops/fp8_amax_scale.py @7499fca"
        return wording.explanation([rule, wording.format_facts(self.format)], [edge], source=source)

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        x, most = inputs["x"], graphcore.CHOSEN_AT_MOST
        exact, low, high = (
            np.asarray(n, np.int32) for n in (graphcore.amax_scale(x, self.format), -most, most)
        )
        is_defined = np.isfinite(x).all() and x.any()
        yield Allowed("log2_scale", INT32, exact, None if is_defined else (low, high))


@operation("scale", ["mse.graphcore"])
class MseScale(Log2Scale):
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
        edges = ["Smaller values cost nothing; inf has E = 126 and NaN has E = -1."]
        return wording.explanation(
            arithmetic, edges, oddities=oddities, source=POPXL_SOURCE, evidence=Evidence.REAL_CODE
        )

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        chosen = graphcore.mse_scale(inputs["x"], self.format)
        yield Allowed("log2_scale", INT32, np.asarray(chosen, np.int32))


@suspects_for.register
def _suspects(contract: TensorScale) -> Iterator[Suspect]:
    yield from other_options(contract)
    yield from input_suspects(contract)
