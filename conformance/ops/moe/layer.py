"""`moe/layer`: tokens through their experts' gated MLPs, and the weighted sum of the results."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Contract, Section
from bitparity.conformance.core.options import Flag, choice
from bitparity.conformance.core.plan import Case, Inputs, Plan, fixed_generator
from bitparity.conformance.core.ports import FLOAT32, Axis, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.judging.display import range_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.gemm.sums.summation import Summation
from bitparity.conformance.ops.moe import assignments, operands
from bitparity.conformance.ops.moe.assignments import PAIRS, Assign, experts_in
from bitparity.conformance.ops.moe.base import (
    EVIDENCE,
    Generator,
    Maker,
    Moe,
    MoeShapes,
    MoeSignature,
    ShapeTable,
)
from bitparity.conformance.ops.moe.combine import SumOptions
from bitparity.reference.base.arrays import Array, DType, Shape, chunks
from bitparity.reference.bounds.activations import TANH_ERRORS
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.gemm.accumulations import ACCUMULATIONS
from bitparity.reference.moe.combining import combined, maybe_rounded
from bitparity.reference.moe.layer import Experts, Steps
from bitparity.reference.moe.products import E4M3
from bitparity.reference.moe.table import (
    ACTIVATIONS,
    GATE_UP_ORDERS,
    QUANTIZED,
    SCALINGS,
    WEIGHT_PLACES,
    Scaling,
)
from bitparity.reports.model.record import Line

_FP8 = np.dtype(E4M3.dtype)
# The tokens that are judged at once hold about so many elements between their pairs.
_ELEMENTS_AT_ONCE = 1 << 21
_TILES = (16, 128)


class LayerOptions(SumOptions):
    scales: Annotated[str, choice(("none", *SCALINGS))] = "none"
    quantized: Annotated[str, choice(QUANTIZED)] = "all"
    gate_up: Annotated[str, choice(GATE_UP_ORDERS)] = "gate_first"
    activation: Annotated[str, choice(ACTIVATIONS)] = "silu"
    weight_on: Annotated[str, choice(WEIGHT_PLACES)] = "output"
    bias: Flag = False
    math: Annotated[str, choice(TANH_ERRORS)] = "libm"
    accumulation: Annotated[str, choice(("any", *ACCUMULATIONS))] = "any"

    def inapplicable(self) -> tuple[str, ...]:
        return ("quantized",) if self.scales == "none" else ()


class _Fp8Weights(Port):
    """Held as codes, and passed in their own dtype."""

    def describe(self) -> str:
        return super().describe().replace(f"as {E4M3.code_dtype}", f"as {_FP8}")

    def argument(self, logical: Array, sizes: Any) -> Array:
        return logical.view(_FP8)


class _LayerSignature(MoeSignature):
    def work_in(self, shape: Shape) -> int:
        """A token meets only its own experts."""
        tokens, top_k, experts, hidden, intermediate = shape
        return (tokens * top_k + experts) * hidden * intermediate


@operation("moe", ["layer"])
@dataclass(frozen=True, kw_only=True)
class Layer(Moe):
    options: LayerOptions
    device: str = "cpu"

    # The weights are the largest input, so a shape has real widths or many experts, but not both.
    table = ShapeTable(
        plain=(16, 2, 4, 256, 256),
        awkward=(
            *((1, 1, 1, 16, 16), (1, 2, 8, 144, 48), (3, 3, 3, 48, 272), (17, 2, 5, 400, 80)),
            *((33, 1, 2, 80, 144), (7, 6, 33, 32, 32), (129, 2, 3, 64, 16), (0, 2, 4, 64, 64)),
        ),
        more_awkward=((65, 4, 7, 528, 208), (257, 3, 6, 112, 400), (2, 8, 9, 1040, 96)),
        production=(
            *((1, 2, 2, 7168, 512), (2, 1, 2, 256, 14336), (4, 4, 4, 2880, 384)),
            *((1, 8, 256, 128, 128), (70, 8, 257, 128, 128), (1040, 2, 8, 512, 256)),
            (33000, 2, 4, 16, 16),
        ),
        more_production=(
            *((2, 2, 2, 7168, 2048), (16, 8, 16, 2048, 768), (5, 4, 4, 2880, 2880)),
            *((300, 10, 512, 256, 128), (4099, 8, 32, 1024, 512), (65537, 1, 2, 256, 128)),
        ),
        batches=(
            *((8, 8, 64, 256, 128), (24, 4, 16, 512, 256), (48, 6, 8, 1024, 256)),
            *((100, 2, 8, 512, 512), (200, 4, 8, 512, 128), (520, 2, 4, 256, 384)),
        ),
        repeatable=(48, 1, 4, 256, 128),
    )

    @property
    def scaling(self) -> Scaling | None:
        return SCALINGS.get(self.options.scales)

    def specialize(self, device: str, declared: Mapping[str, Any]) -> Contract:
        return replace(self, device=device)

    @cached_property
    def signature(self) -> MoeSignature:
        own, scaling = self.options, self.scaling
        both = Axis("intermediate", times=2)
        matrices = {
            "w13": (both, Axis("hidden"), GATE_UP_ORDERS[own.gate_up].summary),
            "w2": (Axis("hidden"), Axis("intermediate"), ""),
        }
        ports = [Port("x", ("tokens", "hidden"))]
        for name, (rows, columns, note) in matrices.items():
            axes = "num_experts", rows, columns
            ports.append(
                _Fp8Weights(name, axes, E4M3, note)
                if scaling
                else Port(name, axes, None, note, like="x")
            )
        ports += [Port("topk_weights", PAIRS, FLOAT32), own.ids_port()]
        for name, (rows, columns, _) in matrices.items() if scaling else ():
            cell = zip((rows, columns), scaling.cell if scaling else (), strict=True)
            scale_axes = (replace(axis, per=size) for axis, size in cell if size)
            ports.append(Port(f"{name}_scale", ("num_experts", *scale_axes), FLOAT32))
        if scaling and scaling.block is None:
            ports += [Port("x_scale", (), FLOAT32), Port("h_scale", (), FLOAT32)]
        if own.bias:
            ports.append(Port("b13", ("num_experts", both), like="x"))
            ports.append(Port("b2", ("num_experts", "hidden"), like="x"))
        width = max(16, *(scaling.cell if scaling else ()), 0)
        return _LayerSignature(
            dims={
                "tokens": 1,
                "top_k": 1,
                "num_experts": 1,
                "hidden": width,
                "intermediate": width,
            },
            inputs=(*ports, *own.map_ports()),
            outputs=(Port("out", ("tokens", "hidden"), like="x"),),
            dtypes=("float16", "bfloat16"),
            flaw=self._flaw,
            whole=("num_experts", "intermediate"),
        )

    def _flaw(self, inputs: Inputs) -> str | None:
        dtype, (experts, *widths) = inputs["x"].dtype, inputs["w2"].shape
        for port in self.signature.inputs:
            if port.like and inputs[port.name].dtype != dtype:
                return f"{port.name} has dtype {inputs[port.name].dtype}, but x has {dtype}"
        if (block := self.scaling and self.scaling.block) and np.mod(widths, block).any():
            return f"hidden and intermediate are {widths}, not multiples of the block, {block}"
        if not all(widths):
            return f"w2 has shape {list(inputs['w2'].shape)}, which holds no weights"
        return self.options.flaw_in(inputs, experts)

    def fitting_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {**sizes, "num_experts": max(sizes["num_experts"], sizes["top_k"])}

    def work_for_a_token(self, sizes: Mapping[str, int]) -> int:
        return sizes["top_k"] * (sizes["hidden"] + sizes["intermediate"])

    @cached_property
    def makers(self) -> Mapping[str, Mapping[str, Maker]]:
        def made(*kinds: operands.Kind) -> dict[str, Maker]:
            return {kind.label: partial(self._inputs, kind, assignments.skewed) for kind in kinds}

        exact = partial(self._inputs, operands.EXACT)
        # Anywhere earlier, such weights would make the activation or a quantiser round.
        far = made(operands.FAR_WEIGHTS) if self.options.weight_on == "output" else {}
        return {
            "values": made(operands.SELECTING, operands.DENSE, operands.EXACT),
            "sizes": made(operands.EXACT, operands.SELECTING),
            "boundaries": {
                **made(operands.SELECTING, operands.ONE_WEIGHT, operands.ONE_SCALE),
                "every token at the first experts": partial(exact, assignments.crowded(0)),
                "every token at the last experts": partial(exact, assignments.crowded(-1)),
                **far,
            },
            "repeat": made(operands.SOME_WEIGHTS),
            "tiny": made(operands.ZEROS),
            "nonfinite": made(operands.NONFINITE),
        }

    def cases(self, check: str, plan: Plan) -> Iterator[Case]:
        yield from super().cases(check, plan)
        # An expert's rows fill its last tile, or leave one over, or leave one free.
        for tile in _TILES if check == "boundaries" else ():
            assign = assignments.in_runs(tile, tile + 1, tile - 1, tile)
            sizes = self.sizes_of(MoeShapes(self, plan).with_tokens(2 * tile + 1))
            inputs = self._inputs(operands.EXACT, assign, sizes, plan.dtype, fixed_generator())
            yield Case(f"experts with about {tile} tokens", inputs)

    def _inputs(
        self,
        kind: operands.Kind,
        assign: Assign,
        sizes: Mapping[str, int],
        dtype: DType,
        generator: Generator,
    ) -> Inputs:
        own = self.options
        experts = sizes["num_experts"] * (2 if own.remote else 1)
        draw = operands.Draw(
            **sizes,
            dtype=dtype,
            generator=generator,
            scaling=self.scaling,
            order=GATE_UP_ORDERS[own.gate_up],
            weighs_the_gate=own.weight_on in ("input", "gate_up"),
        )
        inputs = kind.make(draw) | own.assigned(assign, draw.tokens, draw.top_k, experts, generator)
        return {name: inputs[name] for name in self.signature.input_names}

    def experts(self, inputs: Inputs) -> Experts:
        own, dtype = self.options, inputs["x"].dtype
        declared = None if own.accumulation == "any" else own.accumulation
        summation = Summation(accumulation=declared, device=self.device)
        return Experts(
            tensors=inputs,
            dtype=dtype,
            order=GATE_UP_ORDERS[own.gate_up],
            activation=ACTIVATIONS[own.activation],
            weight_on=own.weight_on,
            scaling=self.scaling,
            quantized=QUANTIZED[own.quantized],
            math=own.math,
            model_for=summation.weakest,
        )

    def steps(self, inputs: Inputs) -> Steps:
        """For the pairs that have a local expert, in their order."""
        experts, dtype = experts_in(inputs), inputs["x"].dtype
        tokens, slots = np.nonzero(experts >= 0)
        weights = Interval.of(inputs["topk_weights"][tokens, slots, None])
        weights = maybe_rounded(weights, self.options.held_in(dtype))
        return self.experts(inputs).steps(inputs["x"][tokens], experts[tokens, slots], weights)

    def terms(self, inputs: Inputs) -> Interval:
        """[tokens, top_k, hidden]: what is summed."""
        is_local = experts_in(inputs) >= 0

        def spread(rows: Array) -> Array:
            terms = np.zeros((*is_local.shape, rows.shape[1]))
            terms[is_local] = rows
            return terms

        return self.steps(inputs).rows.map(spread)

    def sums(self, inputs: Inputs) -> Interval:
        return combined(self.terms(inputs), self.options.held_in(inputs["x"].dtype))

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        sizes = self.sizes_of(self.signature.shape_of(inputs))
        parts = list(chunks(sizes["tokens"], self.work_for_a_token(sizes), _ELEMENTS_AT_ONCE))
        each = (
            self._allowed(self.signature.cropped(inputs, 0, part)) for part in parts or [slice(0)]
        )
        yield Allowed.joined(list(each), np.concatenate)

    def _allowed(self, inputs: Inputs) -> Allowed:
        x = inputs["x"]
        # A quantiser may drop a NaN or spread it over its block, so such a token has no answer.
        is_sound = np.asarray(np.isfinite(Interval.of(x).value).all(axis=1, keepdims=True))
        terms = self.terms(inputs | {"x": np.where(is_sound, x, np.zeros_like(x))})
        return self.options.allowed_sum(terms, x.dtype, is_free=~is_sound)

    def why_unjudged(self, inputs: Inputs) -> str:
        return (
            "over dense weights, the errors that a correct layer may make add up to as much as an "
            "ordinary output. Use `check`, whose weights make every step exact."
        )

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        token, column = index
        own, lines = self.signature.cropped(inputs, 0, slice(token, token + 1)), []
        terms = self.terms(own)
        for slot in np.flatnonzero(experts_in(own)[0] >= 0).tolist():
            label = f"expert {own['topk_ids'][0, slot]}, weight {own['topk_weights'][0, slot]!s}"
            lines.append(range_line(label, terms, (0, slot, column)))
        return [*lines, range_line("sum", self.sums(own), (0, column))]

    def explain(self) -> list[Section]:
        own, scaling = self.options, self.scaling
        b13, b2 = (" + b13[e]", " + b2[e]") if own.bias else ("", "")
        arithmetic = [
            f"For each of a token's experts e: gate, up = x @ w13[e].T{b13}, where "
            f"{GATE_UP_ORDERS[own.gate_up].summary}",
            f"h = {ACTIVATIONS[own.activation].formula}",
            f"row = h @ w2[e].T{b2}",
            f"The routing weight multiplies {WEIGHT_PLACES[own.weight_on]}.",
            f"out = the sum of the token's rows. {own.describe_sum()}",
        ]
        if scaling:
            arithmetic.append(f"The weights are E4M3, with {scaling.summary}. Scales multiply.")
            scale = "amax / 448" if scaling.block is not None else "the given scale"
            arithmetic += [
                f"{name} is divided by {scale}, and rounded to saturating E4M3."
                for name in QUANTIZED[own.quantized]
            ]
        edges = [
            "A token with NaN or inf may have any output, but spoils no other token's.",
            "A sum of zero may have either sign.",
        ]
        if own.remote or own.padding_ids:
            edges.append("A pair without a local expert adds nothing.")
        acceptance = [
            "After each step but the last sum, a kernel may round to x's type or not. Its GEMMs "
            "may sum in any order, as coarsely as the device's tensor cores or the declared "
            "accumulation do.",
            "Most inputs have sparse weights under which no step rounds, so that a wrong expert, "
            "token or scale shows in a single output.",
        ]
        source = "vllm-project/vllm fused_moe/fused_moe.py at 0.36.0"
        return wording.explanation(
            arithmetic, edges, acceptance=acceptance, source=source, evidence=EVIDENCE
        )
