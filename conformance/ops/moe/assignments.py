"""Which experts the tokens go to: the options, the ports and the hard assignments."""

from collections.abc import Callable

import numpy as np

from bitparity.conformance.core.options import Flag, Options
from bitparity.conformance.core.plan import Inputs, limits
from bitparity.conformance.core.ports import INT32, Port
from bitparity.conformance.ops.moe.base import Generator, Listing
from bitparity.reference.base.arrays import Array, DType, first_index, subscript
from bitparity.reference.moe.alignment import local_experts

PAIRS = ("tokens", "top_k")
# From the tokens, top_k and the number of experts to `topk_ids`. A token's experts are distinct.
Assign = Callable[[int, int, int, Generator], Array]

_DISTINCT_TOKENS = 2048
_PADDING_SHARE = 0.2


class AssignmentOptions(Options):
    # There is an `expert_map`, and some experts live on other devices.
    remote: Flag = False
    # An id of -1 sends its pair to no expert.
    padding_ids: Flag = False

    def ids_port(self) -> Port:
        return Port("topk_ids", PAIRS, INT32, "-1 for no expert" if self.padding_ids else "")

    def map_ports(self) -> tuple[Port, ...]:
        note = "[all experts]: each one's local index, or -1 if it is remote"
        return (Listing("expert_map", (), INT32, note),) if self.remote else ()

    def assigned(
        self, assign: Assign, tokens: int, top_k: int, experts: int, generator: Generator
    ) -> Inputs:
        """`topk_ids`, and any `expert_map`, in which half of the `experts` are local."""
        ids = assign(tokens, top_k, experts, generator).astype(np.int32)
        if self.padding_ids:
            # Whole tokens, as in a padded batch, and single slots.
            for shape in ((tokens, 1), ids.shape):
                is_padding = generator.random(shape) < _PADDING_SHARE / 2
                ids[1:] = np.where(is_padding, -1, ids)[1:]
        if not self.remote:
            return {"topk_ids": ids}
        # The last expert is local, and no rule gives the others' places.
        local = np.append(
            generator.permutation(experts - 1)[: max(experts // 2 - 1, 0)], experts - 1
        )
        expert_map = np.full(experts, -1, np.int32)
        expert_map[local] = generator.permutation(len(local))
        return {"topk_ids": ids, "expert_map": expert_map}

    def flaw_in(self, inputs: Inputs, experts: int | None) -> str | None:
        """`experts` is the number of local ones, if that is known."""
        known = experts
        if self.remote:
            known = len(inputs["expert_map"])
            if flaw := outside("expert_map", inputs["expert_map"], -1, experts, "local experts"):
                return flaw
        flaw = outside("topk_ids", inputs["topk_ids"], -int(self.padding_ids), known, "experts")
        has_padding = not self.padding_ids and (inputs["topk_ids"] == -1).any()
        return f"{flaw}; pass padding_ids=True if -1 stands for none" if has_padding else flaw


def outside(name: str, indices: Array, least: int, count: int | None, what: str) -> str | None:
    wrong = indices < least if count is None else (indices < least) | (indices >= count)
    if not wrong.any():
        return None
    at = first_index(wrong)
    known = f"there are {count} {what}" if count is not None else f"that is none of the {what}"
    return f"{subscript(name, at)} is {indices[at]}, but {known}"


def experts_in(inputs: Inputs) -> Array:
    """[tokens, top_k]: each pair's local expert, or -1."""
    return local_experts(inputs["topk_ids"], inputs.get("expert_map"))


def skewed(tokens: int, top_k: int, experts: int, generator: Generator) -> Array:
    """Some experts are hot and about a quarter are empty. The first token has the last expert."""
    liking = generator.standard_normal(experts)
    liking[generator.permutation(experts)[: experts // 4]] = -1000
    keys = liking + generator.gumbel(size=(min(tokens, _DISTINCT_TOKENS), experts))
    keys[:1, -1] = np.inf
    ids = generator.permuted(np.argsort(-keys)[:, :top_k], axis=1)
    return np.concatenate([ids, ids[generator.integers(len(ids) or 1, size=tokens - len(ids))]])


def crowded(first: int) -> Assign:
    """Every token has the same experts: from `first` on, or the last ones if that is negative."""

    def assign(tokens: int, top_k: int, experts: int, generator: Generator) -> Array:
        chosen = np.arange(top_k) + (first if first >= 0 else experts - top_k)
        return generator.permuted(np.tile(chosen, (tokens, 1)), axis=1)

    return assign


def round_robin(tokens: int, top_k: int, experts: int, generator: Generator) -> Array:
    """As many experts as can be have a token, which needs the most padding."""
    return generator.permutation(experts)[np.arange(tokens * top_k) % experts].reshape(-1, top_k)


def in_runs(*lengths: int) -> Assign:
    """The experts get so many tokens in turn, and the last in each slot gets the rest."""

    def assign(tokens: int, top_k: int, experts: int, generator: Generator) -> Array:
        columns = []
        for slot in range(top_k):
            own = np.arange(slot, experts, top_k)
            runs = own.repeat(np.resize(np.roll(lengths, -slot * len(own)), len(own)))[:tokens]
            columns.append(
                generator.permutation(np.append(runs, np.full(tokens - len(runs), own[-1])))
            )
        return np.stack(columns, axis=1)

    return assign


def routing_weights(tokens: int, top_k: int, generator: Generator) -> Array:
    """They fill a float32's mantissa, and do not add up to 1."""
    return generator.uniform(0.05, 1, (tokens, top_k)).astype(np.float32)


def far_from_one(weights: Array, dtype: DType) -> Array:
    """Some tokens' weights are as small as an unnormalised softmax gives, and some are above 1."""
    lowest = max(np.log2(limits(dtype)[1]), -24)
    powers = np.resize(np.array([2, lowest, 1, lowest / 2], np.intp), (len(weights), 1))
    return np.asarray(np.ldexp(weights, powers))
