"""One call under the best theory: the mismatches that remain, and where they lie."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from bitparity.conformance.core.contract import Contract
from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Probe, ValueClass, axes_of, blocks_of, value_classes
from bitparity.conformance.diagnosis.evidence import Call, Masks, without
from bitparity.conformance.diagnosis.excerpts import has_depth, is_matrix
from bitparity.conformance.diagnosis.places import Spots, spots_of
from bitparity.conformance.diagnosis.search import Theory
from bitparity.conformance.judging.judge import Comparison
from bitparity.reference.base.arrays import Array, Shape


@dataclass(frozen=True, eq=False)
class Leftover:
    """`wrong` holds only outputs that still have mismatches."""

    call: Call
    contract: Contract
    inputs: Inputs
    comparisons: dict[str, Comparison]
    wrong: Masks
    is_ordinary: bool

    @staticmethod
    def of(theory: Theory, call: Call) -> "Leftover":
        # A theory may not fit every call, as a padded layout does not fit a short buffer.
        probe = next(theory.as_probes([call]), None)
        inputs, wrong = (probe.case if probe else call.case).inputs, theory.wrong(call)
        by_name = {each.output: each for each in theory.compare(call)}
        return Leftover(call, theory.contract, inputs, by_name, wrong, call.case.is_ordinary)

    @property
    def shape(self) -> Shape:
        """That of the array in which places and classes of values are looked for."""
        if has_depth(self.contract):
            return self.contract.signature.shape_of(self.inputs)[:-1]
        if is_matrix(self.contract):
            return self.contract.signature.shape_of(self.inputs)
        return max((each.wrong for each in self.comparisons.values()), key=np.size).shape

    @property
    def probe(self) -> Probe:
        case = replace(self.call.case, inputs=self.inputs)
        return Probe(case, self.call.observation.outputs, list(self.comparisons.values()))

    def only_in(self, output: str) -> "Leftover":
        return replace(self, wrong={n: mask for n, mask in self.wrong.items() if n == output})

    @property
    def values(self) -> Array:
        return next(iter(self.inputs.values()))

    @cached_property
    def classes(self) -> list[ValueClass]:
        return list(value_classes(self.contract, self.inputs))

    def in_classes(self, chosen: Iterable[int], output: str) -> Array:
        """A mask over an output. A scale is in a class if any value of its block is."""
        mask = reduce(np.logical_or, (self.classes[each].members for each in chosen))
        reached = np.zeros(self.comparisons[output].wrong.shape, bool)
        lying = self.contract.signature.as_matrix(output, reached)
        if lying.shape != reached.shape or not lying.flags.c_contiguous:
            across = tuple(axis for axis, size in enumerate(lying.shape) if size == 1)
            lying[...] = mask.any(axis=across, keepdims=True)
        elif reached.shape == mask.shape:
            return mask
        elif reached.ndim < mask.ndim:
            return np.asarray(mask.any(axis=tuple(range(reached.ndim, mask.ndim))))
        elif "padding" not in output and (blocks := blocks_of(self.contract, mask.shape)):
            return np.reshape(blocks.split(mask).any(axis=1), reached.shape)
        return reached

    def spots(self) -> Spots | None:
        # One number for the whole call has no place, but goes wrong with the parts that have one.
        placed = {n: m for n, m in self.wrong.items() if m.ndim and "padding" not in n}
        masks = [self.contract.signature.as_matrix(name, mask) for name, mask in placed.items()]
        is_own = has_depth(self.contract) or is_matrix(self.contract) or not masks
        shape = self.shape if is_own else max(masks, key=np.size).shape
        spots = spots_of(shape, masks, self.is_ordinary)
        axes = spots and axes_of(self.contract, max(placed, key=lambda name: placed[name].size))
        if not spots or not axes:
            return spots
        *outer, row, column = ("", *axes.down, *axes.across)
        nouns = {"row": row, "column": column} | ({"expert": outer[1]} if len(outer) == 2 else {})
        return spots._replace(nouns={axis: noun for axis, noun in nouns.items() if noun})

    def in_finite_blocks(self) -> "Leftover":
        """In a block with NaN or inf, a wrong scale shows as wrong codes, hiding its pattern."""
        if "codes" not in self.wrong or not (blocks := blocks_of(self.contract, self.shape)):
            return self
        nonfinite = np.any(blocks.split(~np.isfinite(self.values)), axis=1)
        return replace(self, wrong=without(self.wrong, {"codes": blocks.spread(nonfinite)}))
