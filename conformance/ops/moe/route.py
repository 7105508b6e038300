"""`moe/route`: each token's best experts, and their weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed, any_zero
from bitparity.conformance.core.contract import Contract, Section
from bitparity.conformance.core.options import Flag, Options, choice, default_after, read_by, whole
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import FLOAT32, INT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.judging.display import range_line, value_line
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.moe import logits as kinds
from bitparity.conformance.ops.moe.base import (
    EVIDENCE,
    Generator,
    Maker,
    Moe,
    MoeSignature,
    ShapeTable,
)
from bitparity.reference.base.arrays import Array, DType, Shape, ceil_div
from bitparity.reference.base.counting import counted
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.activations import TANH_ERRORS
from bitparity.reference.moe.routing import TIES, Router, Routing
from bitparity.reference.moe.table import GROUP_SCORES, SCORINGS
from bitparity.reports.model.record import Line

# A weight below this share of its token's total is not an ordinary one.
_ORDINARY_SHARE = 2.0**-10


def _positive(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{name} is {value!r}; give a positive number.")
    return float(value)


class RouteOptions(Options):
    top_k: Annotated[int, whole(1, 64)] = 2
    scoring: Annotated[str, choice(SCORINGS)] = "softmax"
    bias: Flag = False
    groups: Annotated[int, whole(1, 64)] = 1
    top_groups: Annotated[int, whole(1, 64)] = default_after(lambda given: given["groups"])
    group_score: Annotated[str, choice(GROUP_SCORES)] = default_after(
        lambda given: "top2" if given["bias"] and given["groups"] > 1 else "max"
    )
    renormalize: Flag = True
    scaling_factor: Annotated[float, read_by(_positive)] = 1.0
    ties: Annotated[str, choice(TIES)] = "lower_index"
    math: Annotated[str, choice(TANH_ERRORS)] = "libm"
    score_dtype: Annotated[str, choice(("float32", "input"))] = "float32"


class RouteSignature(MoeSignature):
    def steps(self, shape: Shape) -> Shape:
        """Cutting the experts down leaves enough to choose from."""
        tokens, experts = super().steps(shape)
        sizes = range(experts, shape[1], experts)
        fits = (n for n in sizes if not self.flaw({"logits": np.empty((0, n))}))
        return tokens, next(fits, max(shape[1], 1))


@operation("moe", ["route"])
@dataclass(frozen=True, kw_only=True)
class Route(Moe):
    options: RouteOptions

    table = ShapeTable(
        plain=(128, 64),
        awkward=((1, 1), (3, 5), (2, 31), (33, 33), (7, 60), (129, 8), (5, 72), (9, 257), (0, 8)),
        more_awkward=((257, 17), (31, 96), (65, 129), (1025, 24), (2, 1000)),
        production=(
            *((1, 8), (1, 256), (4, 16), (6, 32), (7, 128), (16, 256), (5, 160), (33, 384)),
            *((3, 512), (2, 896), (1040, 256), (4099, 128), (65537, 8)),
        ),
        more_production=((16, 1024), (16384, 256), (8192, 384)),
        batches=((12, 64), (24, 256), (48, 128), (67, 256), (200, 512), (400, 32), (768, 256)),
    )

    @classmethod
    def of(cls, name: str, options: RouteOptions) -> Contract:
        if options.top_groups > options.groups:
            raise InputError(
                f"top_groups is {options.top_groups}, but there are {options.groups} groups."
            )
        return cls(name=name, options=options)

    @cached_property
    def signature(self) -> MoeSignature:
        chosen = ("tokens", self.options.top_k)
        bias = Port("bias", ("num_experts",), FLOAT32, "added to the scores, for the choice alone")
        return RouteSignature(
            dims={"tokens": 1, "num_experts": self.options.groups},
            inputs=(Port("logits", ("tokens", "num_experts")), *[bias][: self.options.bias]),
            outputs=(
                Port("topk_weights", chosen, FLOAT32, "in the order of topk_ids"),
                Port("topk_ids", chosen, INT32, "or int64; in any order", or_dtype="int64"),
            ),
            flaw=self._flaw,
        )

    @property
    def least_experts(self) -> int:
        own = self.options
        in_a_group = max(ceil_div(own.top_k, own.top_groups), GROUP_SCORES[own.group_score])
        return own.groups * in_a_group

    def fitting_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {**sizes, "num_experts": max(sizes["num_experts"], self.least_experts)}

    def _flaw(self, inputs: Inputs) -> str | None:
        own, count = self.options, inputs["logits"].shape[1]
        if count % own.groups:
            return f"logits has {counted(count, 'expert')}, which {own.groups} groups do not divide"
        if count < (least := self.least_experts):
            among = f" from {own.top_groups} of {own.groups} groups" if own.groups > 1 else ""
            return (
                f"logits has {counted(count, 'expert')}, but to choose {own.top_k}{among} takes "
                f"{least}"
            )
        return None

    @cached_property
    def makers(self) -> Mapping[str, Mapping[str, Maker]]:
        def made(*chosen: kinds.Kind) -> dict[str, Maker]:
            return {kind.label: partial(self._inputs, kind) for kind in chosen}

        negative = [kinds.NEGATIVE_KEYS][: self.options.bias]
        return {
            "values": made(kinds.ORDINARY, kinds.CLOSE, kinds.TIED, kinds.FAR_APART),
            "sizes": made(kinds.ORDINARY, kinds.TIED, kinds.CLOSE),
            "boundaries": made(
                kinds.TIED, kinds.CLOSE, kinds.FAR_APART, kinds.ONE_GROUP, *negative
            ),
            "tiny": made(kinds.ZEROS),
            "nonfinite": made(kinds.MASKED, kinds.UNDEFINED),
        }

    def _inputs(
        self, kind: kinds.Kind, sizes: Mapping[str, int], dtype: DType, generator: Generator
    ) -> Inputs:
        tokens, experts = sizes.values()
        inputs = kinds.inputs_of(kind, self.router(dtype), tokens, experts, dtype, generator)
        return {name: inputs[name] for name in self.signature.input_names}

    def router(self, dtype: DType) -> Router:
        fields = self.options.values()
        del fields["bias"]
        fields["score_dtype"] = dtype if fields["score_dtype"] == "input" else np.dtype(np.float32)
        return Router(**fields)

    def routing(self, inputs: Inputs) -> Routing:
        return Routing(self.router(inputs["logits"].dtype), inputs["logits"], inputs.get("bias"))

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        if flaw := self._flaw(inputs):
            raise InputError(f"{flaw}.")
        routing = self.routing(inputs)
        ids = observed.get("topk_ids", routing.ids).astype(np.int32)
        wanted = np.where(routing.permits(ids)[:, None], ids, _in_the_places_of(ids, routing.ids))
        yield Allowed("topk_ids", INT32, wanted.astype(np.int32))

        # A wrong expert counts once: the weights are those of the kernel's own.
        picks = ids.clip(0, inputs["logits"].shape[1] - 1)
        weights, has_experts = routing.weights(picks), (picks == ids).all(axis=1, keepdims=True)
        allowed = Allowed.within("topk_weights", FLOAT32, weights)
        ordinary = weights.value > _ORDINARY_SHARE * weights.value.sum(axis=1, keepdims=True)
        is_vague = ordinary & (weights.low <= 0) & has_experts & ~routing.is_undefined[:, None]
        yield replace(
            allowed.also(weights.low <= 0, any_zero, opens=False),
            judged=None if has_experts.all() else has_experts,
            unjudged=is_vague if is_vague.any() else None,
        )

    def why_unjudged(self, inputs: Inputs) -> str:
        return (
            "the chosen experts' scores are so small that a correct kernel may take them for zero. "
            "Use larger logits, or `check`."
        )

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        token = index[0]
        routing = self.routing(self.signature.cropped(inputs, 0, slice(token, token + 1)))
        ranked = routing.experts.best(self.options.top_k + 1)[0].tolist()
        lines = []
        for expert in dict.fromkeys([*routing.ids[0].tolist(), *ranked]):
            note = "chosen" if expert in routing.ids else "not chosen"
            lines.append(value_line(f"logit of expert {expert}", routing.logits[0, expert], note))
            if self.options.bias:
                lines.append(range_line("  score + bias", routing.experts.keys, (0, expert)))
        return lines

    def explain(self) -> list[Section]:
        own = self.options
        keys = "scores + bias" if own.bias else "scores"
        arithmetic = [f"scores = {own.scoring}(logits), in float32"]
        if own.groups > 1:
            best = "best" if own.group_score == "max" else "sum of the best two"
            arithmetic.append(
                f"The experts form {own.groups} groups of neighbours, each ranked by the {best} of "
                f"its {keys}. Only the top {own.top_groups} groups take part."
            )
        arithmetic.append(f"topk_ids = the {own.top_k} experts with the highest {keys}")
        share = " / their sum" if own.renormalize else ""
        factor = f" * {own.scaling_factor}" if own.scaling_factor != 1 else ""
        arithmetic.append(f"topk_weights = their scores{share}{factor}")
        winner = "either" if own.ties == "any" else f"the {own.ties.replace('_', ' ')}"
        edges = [
            f"Of two experts with the same logit and bias, {winner} wins; so too of two groups.",
            "A logit of -inf scores 0.",
            "A token with NaN, +inf or nothing but -inf may have any weights, but its experts must "
            "exist and be distinct.",
        ]
        acceptance = [
            "A token's experts may come in any order. Two whose scores lie within float32's error "
            "of each other may change places. Weights are judged for the kernel's own experts."
        ]
        source = (
            "vllm-project/vllm fused_moe/router/ at 0.36.0, csrc topk_softmax_kernels.cu @01cc1d3"
        )
        return wording.explanation(
            arithmetic, edges, acceptance=acceptance, source=source, evidence=EVIDENCE
        )


def _in_the_places_of(ids: Array, wanted: Array) -> Array:
    """`wanted`, in the order that differs least from `ids`."""
    is_repeat = np.tril(ids[:, :, None] == ids[:, None], -1).any(axis=2)
    matches = ids[:, :, None] == wanted[:, None]
    result = ids.copy()
    result[~matches.any(axis=2) | is_repeat] = wanted[~matches.any(axis=1)]
    return result
