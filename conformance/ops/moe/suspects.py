"""The known conventions and faults of routers, sorts by expert, layers and their sums."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed, any_zero
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Clues, Suspect, measured_suspects, suspects_for
from bitparity.conformance.ops.moe.align import Align
from bitparity.conformance.ops.moe.assignments import AssignmentOptions, experts_in
from bitparity.conformance.ops.moe.combine import Combine
from bitparity.conformance.ops.moe.layer import Layer
from bitparity.conformance.ops.moe.route import Route
from bitparity.conformance.ops.suspects import changing, other_option
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.table import get_format
from bitparity.reference.moe.alignment import Alignment
from bitparity.reference.moe.combining import maybe_rounded
from bitparity.reference.moe.routing import Ranking, Routing, marked
from bitparity.reference.moe.table import (
    ACTIVATIONS,
    GATE_UP_ORDERS,
    GROUP_SCORES,
    QUANTIZED,
    SCORINGS,
    WEIGHT_PLACES,
    Scaling,
)

Change = Callable[[Array], Array]

_TILES = (32, 64, 128, 256)


def _other_values(
    contract: Contract, option: str, values: Iterable[Any], text: Callable[[Any], str]
) -> Iterator[Suspect]:
    current = contract.options.values()
    for value in values:
        if current.get(option, value) != value:
            yield other_option(contract, option, value, text(value))


def _variant(cause: str, text: str, kind: type[Contract], contract: Contract) -> Suspect:
    """The same contract as a subclass with a fault. It can be only one of those at a time."""
    own = {each.name: getattr(contract, each.name) for each in fields(contract)}
    return Suspect(cause, "arithmetic", text, kind(**own))


def _changed(cause: str, text: str, contract: Contract, name: str, change: Change) -> Suspect:
    return Suspect(cause, name, text, contract, changing(name, change))


# Routing.


class _BiasedRouting(Routing):
    @property
    def weighed_by(self) -> Interval:
        return self.experts.keys


class _BiasedWeights(Route):
    def routing(self, inputs: Inputs) -> Routing:
        return _BiasedRouting(self.router(inputs["logits"].dtype), inputs["logits"], inputs["bias"])


@dataclass(frozen=True, eq=False, kw_only=True)
class _ZeroedRouting(Routing):
    is_kept: Array

    @cached_property
    def experts(self) -> Ranking:
        ranking = Routing(self.router, self.logits, self.bias).experts
        return replace(ranking, keys=ranking.keys.where(self.is_kept, 0))


class _MaskedWithZero(Route):
    def routing(self, inputs: Inputs) -> Routing:
        right = super().routing(inputs)
        router = right.router
        kept = marked(right.groups.best(router.top_groups), router.groups)
        is_kept = kept.repeat(right.logits.shape[1] // router.groups, axis=1)
        flat = replace(router, groups=1, top_groups=1, ties="any")
        return _ZeroedRouting(flat, right.logits, right.bias, is_kept=is_kept)


@suspects_for.register
def _of_a_router(contract: Route) -> Iterator[Suspect]:
    own = contract.options
    how = "does not divide" if own.renormalize else "divides"
    text = f"it {how} the weights by their sum"
    yield other_option(contract, "renormalize", not own.renormalize, text)
    yield from _other_values(contract, "scoring", SCORINGS, "its scores are a {}".format)
    ties = {
        "lower_index": "of two experts that tie, the lower index wins",
        "higher_index": "of two experts that tie, the higher index wins",
        "any": "of two experts that tie, either may win, as under torch.topk",
    }
    yield from _other_values(contract, "ties", ties, ties.__getitem__)
    if own.bias:
        text = "the weights include the bias, which should only steer the choice"
        yield _variant("bias-in-weights", text, _BiasedWeights, contract)
        text = "it chooses the experts without the bias"
        yield _changed("bias-ignored", text, contract, "bias", np.zeros_like)
    if own.top_groups < own.groups:
        ranked_by = {"max": "its best expert alone", "top2": "the sum of its best two experts"}
        yield from _other_values(
            contract,
            "group_score",
            GROUP_SCORES,
            lambda by: f"a group is ranked by {ranked_by[by]}",
        )
        everywhere = contract.with_options(top_groups=own.groups)
        yield Suspect("groups-ignored", "groups", "it chooses from every group", everywhere)
        text = "the other groups' experts get the key 0 in place of -inf, and beat negative keys"
        yield _variant("groups-masked-with-zero", text, _MaskedWithZero, contract)
    if own.scoring == "sigmoid":
        yield from _other_values(contract, "math", ["approx"], lambda _: "it uses the fast tanh")
    text = "it rounds its scores to the logits' type"
    yield from _other_values(contract, "score_dtype", ["input"], lambda _: text)


@measured_suspects.register
def _other_factor(contract: Route, clues: Clues) -> Iterator[Suspect]:
    for each in (each for _, each in clues.failing if each.output == "topk_weights"):
        with np.errstate(all="ignore"):
            gain = np.median(
                values_of(each.format, each.actual) / values_of(each.format, each.expected)
            )
        factor = float(f"{gain * contract.options.scaling_factor:.4g}")
        if 0 < factor < np.inf and factor != contract.options.scaling_factor:
            text = f"it scales the weights by {factor}"
            yield other_option(contract, "scaling_factor", factor, text)
        return


# Sorting by expert.


class _SpareBlocks(Alignment):
    @cached_property
    def block_experts(self) -> Array:
        return np.arange(len(self.counts)).repeat(
            self.counts // self.block_size + (self.counts > 0)
        )


class _PadsFullRuns(Align):
    def alignment(self, inputs: Inputs) -> Alignment:
        return _SpareBlocks(super().alignment(inputs).experts, self.options.block_size)


class _GlobalIds(Align):
    def block_experts(self, inputs: Inputs, alignment: Alignment) -> Array:
        return alignment.block_experts


def _assignment_suspects(contract: Contract, own: AssignmentOptions) -> Iterator[Suspect]:
    def wrapped(inputs: Inputs) -> Inputs:
        ids = inputs["topk_ids"]
        # A layer's weights, or an `expert_map`, say how many experts there are.
        listed = inputs.get("expert_map", inputs.get("w2"))
        count = own.values().get("num_experts", 1) if listed is None else len(listed)
        return inputs | {"topk_ids": np.where(ids < 0, count - 1, ids)}

    if own.padding_ids:
        text = "an id of -1 counts from the end, and so names the last expert"
        yield Suspect("padding-id-wraps", "topk_ids", text, contract, wrapped)
        text = "an id of -1 is taken for expert 0"
        yield _changed("padding-id-clamped", text, contract, "topk_ids", lambda ids: ids.clip(0))
    if own.remote:
        text = "a remote expert is taken for local expert 0"
        yield _changed("remote-clamped", text, contract, "expert_map", lambda to: to.clip(0))
        text = "a remote expert's -1 counts from the end, and so names the last local expert"
        yield _changed(
            "remote-wraps", text, contract, "expert_map", lambda to: np.where(to < 0, to.max(), to)
        )


@suspects_for.register
def _of_a_sort(contract: Align) -> Iterator[Suspect]:
    sizes = (1, 4, 8, 16, *_TILES)
    yield from _other_values(contract, "block_size", sizes, "it pads runs to blocks of {}".format)
    remote = {
        "marked": "remote experts keep their blocks, marked with -1",
        "dropped": "remote experts' pairs are left out",
    }
    yield from _other_values(contract, "remote_pairs", remote, remote.__getitem__)
    text = "a run that fills its last block gets one more, of nothing but padding"
    yield _variant("full-run-padded", text, _PadsFullRuns, contract)
    if contract.options.remote:
        text = "expert_ids holds global ids, in place of local ones"
        yield _variant("expert-map-ignored", text, _GlobalIds, contract)
    yield from _assignment_suspects(contract, contract.options)


# The layer, and its last sum.


class _Truncating:
    def allowed(self: Any, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        sums, format = self.sums(inputs), get_format(next(iter(inputs.values())).dtype)
        allowed = Allowed.within("out", format, sums, "toward_zero")
        yield allowed.also(values_of(format, allowed.expected) == 0, any_zero)


class _TruncatingSum(_Truncating, Combine): ...


class _TruncatingLayer(_Truncating, Layer): ...


class _UnweightedBias(Layer):
    def terms(self, inputs: Inputs) -> Interval:
        experts, bias = experts_in(inputs), inputs["b2"]
        added = Interval.of(bias[experts]).where(experts[..., None] >= 0, 0)
        terms = super().terms(inputs | {"b2": np.zeros_like(bias)}) + added
        return maybe_rounded(terms, bias.dtype)


class _OneScaleForARow(Layer):
    def experts(self, inputs: Inputs) -> Any:
        assert self.scaling
        return replace(super().experts(inputs), scaling=replace(self.scaling, block=0))


def _weight_suspects(contract: Contract) -> Iterator[Suspect]:
    changes: dict[str, tuple[str, Change]] = {
        "ignored": ("it ignores the routing weights", np.ones_like),
        "twice": ("it applies each routing weight twice", np.square),
        "renormalized": (
            "it divides a token's routing weights by their sum",
            lambda weights: weights / weights.sum(axis=1, keepdims=True),
        ),
        "of-first-slot": (
            "a token's first routing weight stands for all of them",
            lambda weights: np.broadcast_to(weights[:, :1], weights.shape),
        ),
        "transposed": (
            "it reads topk_weights as [top_k, tokens]",
            lambda weights: weights.reshape(weights.shape[::-1]).T,
        ),
    }
    for name, (text, change) in changes.items():
        yield _changed(f"routing-weight-{name}", text, contract, "topk_weights", change)


def _sum_suspects(contract: Contract, truncating: type[Contract]) -> Iterator[Suspect]:
    text = "the sum is truncated to the output's type, not rounded to nearest"
    yield _variant("sum-truncated", text, truncating, contract)
    text = "it rounds routing weights or partial sums to the input's type"
    yield from _other_values(contract, "sum_dtype", ["input"], lambda _: text)


@suspects_for.register
def _of_a_sum(contract: Combine) -> Iterator[Suspect]:
    def inverted(inputs: Inputs) -> Inputs:
        stored, places = map(np.asarray, contract.signature.arguments(inputs)[:2])
        return inputs | {"rows": stored[np.argsort(places, axis=None).reshape(places.shape)]}

    if contract.options.weighted:
        yield from _weight_suspects(contract)
    if contract.options.permuted:
        text = "it takes places for the pair of each row, in place of the row of each pair"
        yield Suspect("places-inverted", "places", text, contract, inverted)
    if "topk_ids" in contract.signature.input_names:
        text = "it reads the rows of pairs that have no local expert, and their NaN gets through"
        yield Suspect("skipped-rows-read", "topk_ids", text, contract, _without_ids)
    yield from _other_values(contract, "subnormals", ["flushed"], lambda _: "it flushes subnormals")
    yield from _sum_suspects(contract, _TruncatingSum)


def _without_ids(inputs: Inputs) -> Inputs:
    return {name: array for name, array in inputs.items() if name != "topk_ids"}


@suspects_for.register
def _of_a_layer(contract: Layer) -> Iterator[Suspect]:
    own = contract.options
    yield from _other_values(
        contract, "gate_up", GATE_UP_ORDERS, lambda o: GATE_UP_ORDERS[o].summary
    )
    yield from _other_values(
        contract, "activation", ACTIVATIONS, lambda name: f"h = {ACTIVATIONS[name].formula}"
    )
    yield from _other_values(
        contract,
        "weight_on",
        WEIGHT_PLACES,
        lambda place: f"the routing weight multiplies {WEIGHT_PLACES[place]}",
    )
    yield from _weight_suspects(contract)
    yield from _assignment_suspects(contract, own)
    if contract.scaling:
        yield from _scale_suspects(contract, contract.scaling)
    for name in ("b13", "b2") if own.bias else ():
        yield _changed(f"{name}-ignored", f"it ignores {name}", contract, name, np.zeros_like)
    if own.bias and own.weight_on == "output":
        text = "it adds b2 after the routing weight, which should multiply that too"
        yield _variant("b2-unweighted", text, _UnweightedBias, contract)
    for name, dim in (("w13", "hidden"), ("w2", "intermediate")):
        for tile in _TILES:
            text = f"it drops the last partial tile of {tile} along {dim}"
            yield _changed("dropped-k-tail", text, contract, name, partial(_in_whole_tiles, tile))
    yield from _sum_suspects(contract, _TruncatingLayer)
    yield from _other_values(contract, "math", ["approx"], lambda _: "it uses the fast tanh")


def _in_whole_tiles(tile: int, matrices: Array) -> Array:
    kept = matrices.copy()
    kept[..., matrices.shape[2] // tile * tile :] = 0
    return kept


def _scale_suspects(contract: Layer, scaling: Scaling) -> Iterator[Suspect]:
    def quantized(choice: str) -> str:
        return f"besides the weights, it quantises {' and '.join(QUANTIZED[choice]) or 'nothing'}"

    yield from _other_values(contract, "quantized", QUANTIZED, quantized)
    changes: dict[str, tuple[str, Change]] = {
        "scale-ignored": ("it ignores {}", np.ones_like),
        "scale-inverted": ("it divides by {}", np.reciprocal),
    }
    of_weights: dict[str, tuple[str, Change]] = {
        "first-expert-scale": (
            "expert 0's {} stands for every expert's",
            lambda scales: np.broadcast_to(scales[:1], scales.shape),
        )
    }
    if all(scaling.cell):
        of_weights["scales-transposed"] = (
            "it reads each expert's {} column by column",
            lambda s: s.reshape(len(s), s.shape[2], s.shape[1]).swapaxes(1, 2),
        )
        of_weights["first-block-scale"] = (
            "a row's first {} stands for all its blocks",
            lambda scales: np.broadcast_to(scales[..., :1], scales.shape),
        )
        text = "a whole row of x or h has one scale, in place of one for each block"
        yield _variant("row-scales", text, _OneScaleForARow, contract)
    for name in (name for name in contract.signature.input_names if name.endswith("_scale")):
        for cause, (text, change) in (changes | of_weights if name[0] == "w" else changes).items():
            yield _changed(cause, text.format(name), contract, name, change)
    if scaling.block is None:
        yield Suspect(
            "x-scale-for-h",
            "h_scale",
            "it quantises h under x_scale",
            contract,
            lambda inputs: inputs | {"h_scale": inputs["x_scale"]},
        )
