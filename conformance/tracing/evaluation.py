"""Running a traced function on ranges, under one choice of the roundings that a kernel keeps."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from bitparity.conformance.tracing import rules
from bitparity.conformance.tracing.choices import on_host
from bitparity.conformance.tracing.dispatch import Live, checked, if_kept, result_of
from bitparity.conformance.tracing.graph import Trace, source_of
from bitparity.conformance.tracing.nodes import dtype_of, held_as, is_float, shape_of
from bitparity.conformance.tracing.options import TracedOptions
from bitparity.conformance.tracing.plan import plan_of
from bitparity.conformance.tracing.ranges.casts import HALVES, cast
from bitparity.conformance.tracing.ranges.complex_numbers import parts_of
from bitparity.conformance.tracing.ranges.context import Context, NoRule, Step, with_declared_zeros
from bitparity.conformance.tracing.ranges.range import Range
from bitparity.conformance.tracing.shown import Shown, narrowed_to
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import InputError, first_line
from bitparity.reference.bounds.intervals import Interval


class Rounding(NamedTuple):
    """To 16 bits: of a node's result, or else of the number or 0-d tensor that is its `operand`."""

    node: Node
    operand: int | None = None


Kept = Mapping[Rounding, bool]


class _Ends(NamedTuple):
    """What is left of one run: the outputs, and the other nodes that decide how sharp they are."""

    kept: Kept
    outputs: dict[str, Range]
    nodes: dict[Node, Range]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`observed` holds the values of the kernel's outputs, from which what depends on them starts.

    It runs where its largest input is, which for arrays is the CPU. The kernel ran on `device`.
    A rounding that a method's `kept` does not name may go either way.
    """

    trace: Trace
    inputs: Mapping[str, Array | Tensor]
    observed: Mapping[str, Array | Tensor]
    options: TracedOptions
    device: str = "cpu"
    _latest: list[_Ends] = field(default_factory=list, init=False, repr=False)
    _products: dict[Node, Range] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def optional_roundings(self) -> list[Rounding]:
        return [
            Rounding(step.node, place)
            for step in plan_of(self.trace)
            for place in (*step.narrowed, *([None] if step.may_skip_rounding else []))
        ]

    def outputs(self, kept: Kept) -> dict[str, Interval]:
        return {name: on_host(x) for name, x in self.output_ranges(kept).items()}

    def steps(self, kept: Kept) -> Iterator[tuple[Node, Any]]:
        """Each node's interval, before its rounding to 16 bits."""
        return ((node, on_host(x)) for node, x in self.ranges(kept))

    def mismatches(self, kept: Kept) -> int:
        """The number of observed elements that are wrong."""
        ranges = self.output_ranges(kept)
        return sum(
            int((~ranges[name].admits(own)).count_nonzero()) for name, own in self._outputs.items()
        )

    def output_ranges(self, kept: Kept) -> dict[str, Range]:
        return self._ends(kept).outputs

    def deciding_ranges(self, kept: Kept) -> Iterator[tuple[str, Node, Range]]:
        """For each observed output, the ranges that must be narrow for it to be judged."""
        ends = self._ends(kept)
        yield from ((name, self.trace.outputs[name], ends.outputs[name]) for name in self.observed)
        yield from ((name, node, ends.nodes[node]) for node, name in self._shown.deciding.items())

    def _ends(self, kept: Kept) -> _Ends:
        if not self._latest or self._latest[0].kept != kept:
            self._latest.clear()
            wanted = {*self.trace.outputs.values(), *self._shown.deciding}
            found = {node: x for node, x in self.ranges(kept) if node in wanted}
            named = {
                name: self._stored(found[node], node) if is_float(node) else found[node]
                for name, node in self.trace.outputs.items()
            }
            deciding = {node: found[node] for node in self._shown.deciding}
            self._latest.append(_Ends(dict(kept), named, deciding))
        return self._latest[0]

    def _stored(self, x: Range, node: Node) -> Range:
        stored = with_declared_zeros(cast(x, dtype_of(node)), self.options)
        # The sign of a zero follows from the arrangement of a formula, and the user wrote none.
        return stored.with_either_zero() if self.trace.takes_gradient else stored

    def ranges(self, kept: Kept) -> Iterator[tuple[Node, Any]]:
        """Each node's range. It is let go after its last use."""
        _keep_freed_memory()
        live: dict[Node, Any] = {}
        # An output is judged by its own range, and not by what the kernel has made of it.
        unseen: dict[Node, Range] = {}
        for step in plan_of(self.trace):
            node = step.node
            source = self._shown.ways_out.get(node)
            try:
                given = live | {source: unseen[source]} if source in unseen else live
                result = self._result(step, given, kept)
            except NoRule as error:
                raise InputError(f"{source_of(node)}\n{error}") from None
            except torch.OutOfMemoryError:
                raise
            except (TypeError, ValueError, IndexError, RuntimeError) as error:
                raise InputError(
                    f"{source_of(node)}\n{node.target} has no rule for these arguments "
                    f"({first_line(error)}); write it in another way, or pass its result in."
                ) from error
            is_kept = kept.get(Rounding(node)) if step.may_skip_rounding else step.rounds
            live[node] = if_kept(result, step.dtype, is_kept)
            # A kernel that drops a rounding goes on from a value that it does not show.
            if node in self._shown.own and (is_kept or step.dtype not in HALVES):
                unseen[node] = live[node]
                live[node] = narrowed_to(self._shown.own[node], live[node])
            yield node, result
            del result
            for operand in step.last_uses:
                del live[operand]
                unseen.pop(operand, None)

    @cached_property
    def _home(self) -> torch.device:
        tensors = (each for each in self.inputs.values() if isinstance(each, Tensor))
        largest = max(tensors, key=Tensor.numel, default=None)
        return torch.device("cpu") if largest is None else largest.device

    def _given(self, node: Node) -> Any:
        """An input, or a constant of the function's."""
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self.trace.module)
        return next(self.inputs[key] for key, each in self.trace.inputs.items() if each is node)

    def _values(self, given: Array | Tensor) -> Tensor:
        if not isinstance(given, Tensor):
            wide = np.complex128 if np.iscomplexobj(given) else np.float64
            with np.errstate(invalid="ignore"):
                given = torch.from_numpy(np.array(given, wide, order="C"))
        tensor = given.detach().to(self._home).resolve_conj()
        return tensor if tensor.is_complex() else tensor.view(held_as(tensor.dtype)).double()

    @cached_property
    def _outputs(self) -> dict[str, Tensor]:
        return {
            name: self._values(own).reshape(shape_of(self.trace.outputs[name]))
            for name, own in self.observed.items()
        }

    @cached_property
    def _shown(self) -> Shown:
        return Shown(self.trace, self._outputs)

    def _result(self, step: Step, live: Live, kept: Kept) -> Any:
        node = step.node
        if node.op != "call_function":
            values = checked(self._values(self._given(node)), step.dtype)
            return (
                parts_of(Range.of(torch.view_as_real(values)))
                if values.is_complex()
                else Range.of(values)
            )
        if node in self._products:
            return self._products[node]
        c = Context(step, self.options, self._home, self.device, self._shown.indices.get(node))
        result = result_of(c, live, lambda place: kept.get(Rounding(node, place)))
        # These are the dearest steps, and most are the same under any choice of roundings.
        if step.name in rules.PRODUCTS and not step.follows_a_rounding:
            self._products[node] = result
        return result


@cache
def _keep_freed_memory() -> None:
    """glibc keeps free memory up to twice the largest block so far, which can be 32 MiB at most.

    Without that, half of an evaluation's time goes into page faults for its temporaries.
    """
    np.empty(31 << 20, np.uint8)
