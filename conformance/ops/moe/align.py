"""`moe/align`: the pairs of a token and an expert, sorted into blocks of one expert each."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated

import numpy as np

from bitparity.conformance.core.allowed import Allowed, Observed
from bitparity.conformance.core.contract import Reach, Section
from bitparity.conformance.core.options import choice, whole
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import INT32, Port
from bitparity.conformance.core.registry import operation
from bitparity.conformance.core.storage import Extra, Storage, WrongSignature
from bitparity.conformance.ops import wording
from bitparity.conformance.ops.moe import assignments
from bitparity.conformance.ops.moe.assignments import Assign, AssignmentOptions, experts_in
from bitparity.conformance.ops.moe.base import (
    EVIDENCE,
    Generator,
    Listing,
    Maker,
    Moe,
    MoeSignature,
    ShapeTable,
)
from bitparity.reference.base.arrays import Array, DType, Shape, round_up
from bitparity.reference.base.counting import counted
from bitparity.reference.moe.alignment import Alignment
from bitparity.reports.model.record import Line

# It stands in the places that a kernel's list is too short to have.
MISSING = np.iinfo(np.int32).min


class AlignOptions(AssignmentOptions):
    num_experts: Annotated[int, whole(1, 1 << 14)] = 64
    block_size: Annotated[int, whole(1, 1024)] = 16
    remote_pairs: Annotated[str, choice(("marked", "dropped"))] = "marked"

    def inapplicable(self) -> tuple[str, ...]:
        return () if self.remote else ("remote_pairs",)


class _AnyLength(Storage):
    """Libraries differ in how much room they leave after the last block."""

    def read(self, name: str, returned: Array) -> tuple[Array, list[Extra]]:
        if returned.dtype.name not in ("int32", "int64") or returned.ndim != 1:
            found = f"{returned.dtype} {list(returned.shape)}"
            raise WrongSignature(f"{name} is {found}, not a vector of int32")
        codes = np.full(self.shape, MISSING, np.int32)
        codes[: len(returned)] = returned[: len(codes)].clip(MISSING, -1 - MISSING)
        return codes, []


@dataclass(frozen=True, kw_only=True, eq=False)
class AlignSignature(MoeSignature):
    options: AlignOptions

    def storage(self, inputs: Inputs) -> dict[str, Storage]:
        pairs, block = inputs["topk_ids"].size, self.options.block_size
        room = round_up(pairs + self.options.num_experts * block, block)
        return super().storage(inputs) | {
            "sorted_ids": _AnyLength(INT32, (room,)),
            "expert_ids": _AnyLength(INT32, (room // block,)),
        }


@operation("moe", ["align"])
@dataclass(frozen=True, kw_only=True)
class Align(Moe):
    options: AlignOptions

    table = ShapeTable(
        plain=(256, 4),
        awkward=((1, 1), (1, 8), (3, 3), (17, 1), (33, 6), (127, 8), (129, 8), (1025, 1), (0, 2)),
        more_awkward=((31, 5), (255, 4), (513, 2), (2049, 10)),
        production=((2, 8), (7, 4), (16, 8), (128, 8), (1040, 6), (4099, 8), (65537, 2)),
        more_production=((16384, 8), (131073, 8)),
        batches=((12, 8), (24, 8), (48, 8), (67, 8), (200, 8), (400, 8), (768, 8)),
    )

    @cached_property
    def signature(self) -> MoeSignature:
        own = self.options
        at_least = f"[padded_total / {own.block_size} or more]"
        return AlignSignature(
            dims={"tokens": 1, "top_k": 1},
            inputs=(own.ids_port(), *own.map_ports()),
            outputs=(
                Listing("sorted_ids", (), INT32, "[padded_total or more]: token * top_k + slot"),
                Listing("expert_ids", (), INT32, f"{at_least}: the expert of each block"),
                Port(
                    "padded_total", (1,), INT32, "how much of sorted_ids counts", or_dtype="int64"
                ),
            ),
            flaw=self._flaw,
            options=own,
        )

    def _flaw(self, inputs: Inputs) -> str | None:
        count = self.options.num_experts
        if len(inputs.get("expert_map", range(count))) != count:
            return (
                f"expert_map has {counted(len(inputs['expert_map']), 'entry', 'entries')}, but "
                f"num_experts is {count}"
            )
        return self.options.flaw_in(inputs, count)

    def fitting_sizes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {**sizes, "top_k": min(sizes["top_k"], self.options.num_experts)}

    @property
    def reach(self) -> Reach:
        return Reach(dim=0, in_order=True, batch_invariant=False, can_repeat_rows=False)

    @cached_property
    def makers(self) -> Mapping[str, Mapping[str, Maker]]:
        block = self.options.block_size
        kinds: dict[str, Assign] = {
            "ordinary assignments": assignments.skewed,
            "runs that end at the edges of blocks": assignments.in_runs(
                block, block + 1, 0, block - 1, 1, 2 * block, 2 * block + 1
            ),
            "tokens dealt out evenly": assignments.round_robin,
            "every token at the first experts": assignments.crowded(0),
            "every token at the last experts": assignments.crowded(-1),
        }
        made = {label: partial(self._inputs, assign) for label, assign in kinds.items()}
        return {"values": made, "sizes": made, "boundaries": dict(list(made.items())[1:])}

    def _inputs(
        self, assign: Assign, sizes: Mapping[str, int], dtype: DType, generator: Generator
    ) -> Inputs:
        own = self.options
        return own.assigned(assign, sizes["tokens"], sizes["top_k"], own.num_experts, generator)

    def alignment(self, inputs: Inputs) -> Alignment:
        drops = self.options.remote_pairs == "dropped"
        experts = experts_in(inputs) if drops else inputs["topk_ids"]
        return Alignment(experts.reshape(-1), self.options.block_size)

    def block_experts(self, inputs: Inputs, alignment: Alignment) -> Array:
        is_marked = self.options.remote and self.options.remote_pairs == "marked"
        owners = alignment.block_experts
        return inputs["expert_map"][owners] if is_marked else owners

    def allowed(self, inputs: Inputs, observed: Observed) -> Iterator[Allowed]:
        alignment, storage = self.alignment(inputs), self.signature.storage(inputs)
        total = len(alignment.sorted_ids)
        yield Allowed("padded_total", INT32, np.array([total], np.int32))
        yield _listed("expert_ids", storage, self.block_experts(inputs, alignment), -1, np.asarray)
        pairs = inputs["topk_ids"].size
        yield _listed("sorted_ids", storage, alignment.sorted_ids, pairs, alignment.in_rising_order)

    def trace(self, inputs: Inputs, output: str, index: Shape) -> list[Line]:
        alignment, block = self.alignment(inputs), self.options.block_size
        if output == "padded_total":
            return [Line(label="blocks", value=str(len(alignment.block_experts)))]
        place = index[0] * (block if output == "expert_ids" else 1)
        expert, pair = alignment.place_experts[place], alignment.sorted_ids[place]
        run = np.flatnonzero(alignment.place_experts == expert)
        note = (
            f"{counted(np.sum(alignment.experts == expert), 'pair')}, in places {run[0]} to "
            f"{run[-1]}"
        )
        lines = [Line(label="expert", value=str(expert), note=note)]
        if output == "sorted_ids" and pair < len(alignment.experts):
            token, slot = divmod(int(pair), inputs["topk_ids"].shape[1])
            note = f"slot {slot}; it may stand anywhere among the expert's pairs"
            lines.append(Line(label="token", value=str(token), note=note))
        return lines

    def explain(self) -> list[Section]:
        own = self.options
        arithmetic = [
            "sorted_ids lists the pairs, as token * top_k + slot, expert after expert. Each "
            f"expert's run is padded to a multiple of {own.block_size} with tokens * top_k.",
            "expert_ids has the expert of each block, and padded_total the length of all the runs.",
        ]
        edges = ["An expert without tokens has no block."]
        if own.remote and own.remote_pairs == "marked":
            edges.append("expert_ids are local indices, and -1 marks a remote expert's blocks.")
        elif own.remote:
            edges.append("Remote experts' pairs are left out, and the runs are in local order.")
        if own.padding_ids:
            edges.append("A pair whose id is -1 is left out.")
        acceptance = [
            "An expert's pairs may come in any order, also another one each time.",
            "Both lists may have any length, and what follows the last run is not judged.",
        ]
        source = "vllm-project/vllm fused_moe/moe_align_block_size.py at 0.36.0"
        return wording.explanation(
            arithmetic, edges, acceptance=acceptance, source=source, evidence=EVIDENCE
        )


def _listed(
    name: str,
    storage: Mapping[str, Storage],
    wanted: Array,
    filler: int,
    in_order: Callable[[Array], Array],
) -> Allowed:
    """A list that begins with `wanted`, once it is put `in_order`."""
    expected, count = np.full(storage[name].shape, filler, np.int32), len(wanted)
    expected[:count] = wanted
    return Allowed(
        name,
        INT32,
        expected,
        judged=np.arange(len(expected)) < count,
        arrange=lambda codes: np.concatenate([in_order(codes[:count]), expected[count:]]),
    )
