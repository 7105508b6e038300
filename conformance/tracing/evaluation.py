"""Running a traced function on intervals, under one choice of the roundings that a kernel keeps."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from bitparity.conformance.core.options import dtype_name
from bitparity.conformance.tracing import rules
from bitparity.conformance.tracing.arithmetic import is_certain, number, through
from bitparity.conformance.tracing.choices import Choices, choices_of, combined
from bitparity.conformance.tracing.graph import Trace, source_of
from bitparity.conformance.tracing.options import TracedOptions
from bitparity.conformance.tracing.rules import NoRule
from bitparity.reference.base.arrays import Array, Shape
from bitparity.reference.base.errors import InputError
from bitparity.reference.bounds.intervals import Interval
from bitparity.reference.formats.casts import decode, encode
from bitparity.reference.formats.table import get_format

_HALVES = {torch.float16: np.float16, torch.bfloat16: ml_dtypes.bfloat16}
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_LARGEST_WHOLE = 2**53
_WAYS_ROUND = {
    **dict.fromkeys(
        ("mm", "bmm", "addmm", "_scaled_mm"),
        "use a `gemm/` contract, or .int() for integers, or multiply and sum",
    ),
    **dict.fromkeys(
        ("topk", "sort", "argmax", "argmin"), "pass the kernel's own indices as an argument"
    ),
}


class Rounding(NamedTuple):
    """To 16 bits: of a node's result, or else of the number or 0-d tensor that is its `operand`."""

    node: Node
    operand: int | None = None


Kept = Mapping[Rounding, bool]


def name_of(node: Node) -> str:
    """An operator that works in place on an intermediate has the rule of the plain one."""
    return str(getattr(node.target, "__name__", "")).partition(".")[0].removesuffix("_")


def example_of(node: Node) -> torch.Tensor:
    """A tensor of the result's shape and dtype; of the first, if there are several."""
    example = node.meta["val"]
    first: torch.Tensor = example[0] if isinstance(example, tuple | list) else example
    return first


def shape_of(node: Node) -> Shape:
    return tuple(example_of(node).shape)


def values_in(tensor: torch.Tensor) -> Array:
    wide = tensor.detach().cpu().double()
    if tensor.dtype == torch.int64 and (wide.abs() >= _LARGEST_WHOLE).any():
        raise NoRule("Integers from 2**53 on cannot be followed; split them into halves.")
    return wide.numpy()


def cast(x: Interval, dtype: torch.dtype) -> Interval:
    """To 16 or 8 bits through float32, as in torch. An integer that overflows may be any."""
    if dtype in _HALVES or dtype == torch.float32:
        return x.rounded(_HALVES.get(dtype, np.float32))
    if dtype in _FP8:
        format = get_format(dtype_name(dtype))
        # That differs between releases of torch.
        saturates = torch.tensor(1e9).to(dtype).float().isfinite()
        overflow = "saturate" if saturates else "nonfinite"

        def to_grid(end: Array) -> Array:
            codes = encode(end.astype(np.float32), format, overflow=overflow)
            return decode(codes, format).astype(np.float64)

        return through(x, to_grid).open_where(x.is_open)
    if dtype == torch.bool:
        return Interval(*(1.0 * each for each in (x.value != 0, x.smallest != 0, x.largest != 0)))
    if dtype.is_floating_point or dtype.is_complex:
        raise NoRule(f"{dtype} has no rule; compute in float32.")
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    whole = x.map(lambda end: np.trunc(end) + 0.0)
    fits = (whole.low >= least) & (whole.high <= most)
    return whole.where(
        fits, Interval(np.zeros(()), np.asarray(least * 1.0), np.asarray(most * 1.0))
    )


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`observed` holds the kernel's own outputs, from which whatever depends on them starts."""

    trace: Trace
    inputs: Mapping[str, Array]
    observed: Mapping[str, Array]
    options: TracedOptions
    device: str = "cpu"

    @cached_property
    def optional_roundings(self) -> list[Rounding]:
        found = []
        for node in self.trace.module.graph.nodes:
            if node.op != "call_function":
                continue
            found += [Rounding(node, place) for place in _narrowed_operands(node)]
            if _rounds_to_half(node) and any(user.op != "output" for user in node.users):
                found.append(Rounding(node))
        return found

    def outputs(self, kept: Mapping[Rounding, bool]) -> dict[str, Interval]:
        """A rounding that `kept` does not name may go either way."""
        results = {node: x for node, x in self.steps(kept) if node in self.trace.outputs.values()}
        with np.errstate(all="ignore"):
            return {
                name: cast(results[node], example_of(node).dtype)
                if _is_float(node)
                else results[node]
                for name, node in self.trace.outputs.items()
            }

    def steps(self, kept: Mapping[Rounding, bool]) -> Iterator[tuple[Node, Any]]:
        """Each node's range. It is let go after its last use."""
        nodes = [node for node in self.trace.module.graph.nodes if node.op != "output"]
        last_use = {operand: node for node in nodes for operand in node.all_input_nodes}
        live: dict[Node, Any] = {}
        for node in nodes:
            try:
                with np.errstate(all="ignore"):
                    result = self._result(node, live, kept)
                    live[node] = self._passed_on(node, result, kept)
            except NoRule as error:
                raise InputError(f"{source_of(node)}\n{error}") from None
            yield node, result
            for operand in node.all_input_nodes:
                if last_use[operand] is node:
                    del live[operand]

    def _result(self, node: Node, live: Mapping[Node, Any], kept: Mapping[Rounding, bool]) -> Any:
        if example_of(node).is_complex():
            raise NoRule("Complex numbers have no rule; write out the real and imaginary parts.")
        if node.op == "placeholder":
            return next(
                Interval.of(self.inputs[k]) for k, v in self.trace.inputs.items() if v is node
            )
        if node.op == "get_attr":
            return Interval.of(values_in(operator.attrgetter(str(node.target))(self.trace.module)))
        if node.target is operator.getitem:
            pair: Any = map_arg(node.args, live.__getitem__)
            results, place = pair
            if results[place] is None:
                raise NoRule(f"These indices have no rule; {_WAYS_ROUND['argmax']}.")
            return results[place]
        name, dtype = name_of(node), example_of(node).dtype
        target: Any = node.target
        context = rules.Context(
            target,
            shape_of(node),
            not _is_float(node),
            self.options.math == "approx",
            self.options.chain,
        )
        if _is_exact(node, live):
            return _exactly(node, live)
        if name in rules.MOVES:
            return rules.moved(context, *_with_indices_as_tensors(node, live), **node.kwargs)
        if name in rules.ELEMENTWISE:
            operands, more = self._operands(node, live, kept), _as_ranges(node.kwargs, live)
            is_open = reduce(np.logical_or, (live[each].is_open for each in node.all_input_nodes))
            result = rules.ELEMENTWISE[name](context, *operands, **more).open_where(is_open)
        elif name in rules.OTHERS:
            given, more = map_arg((node.args, node.kwargs), live.__getitem__)
            result = rules.OTHERS[name](context, *given, **more)
        else:
            way_round = _WAYS_ROUND.get(
                name, "write it with simpler operators, or pass its result in"
            )
            raise NoRule(f"{node.target} has no rule; {way_round}.")
        if not isinstance(result, Interval) or dtype in (*_HALVES, torch.float32, torch.float64):
            return result
        if _is_of_integers(node):
            # The rule has allowed for roundings, which integers do not have.
            result = Interval(result.value, np.ceil(result.low), np.floor(result.high))
        return cast(result, dtype)

    def _operands(
        self, node: Node, live: Mapping[Node, Any], kept: Mapping[Rounding, bool]
    ) -> list[Any]:
        operands = list(_as_ranges(node.args, live))
        for place, dtype in _narrowed_operands(node).items():
            operands[place] = _if_kept(operands[place], dtype, kept.get(Rounding(node, place)))
        return operands

    def _passed_on(self, node: Node, result: Any, kept: Mapping[Rounding, bool]) -> Any:
        """What later nodes start from."""
        if not isinstance(result, Interval):
            return result
        dtype = example_of(node).dtype
        if dtype in _HALVES:
            is_kept = kept.get(Rounding(node)) if _rounds_to_half(node) else False
            result = _if_kept(result, dtype, is_kept)
            if not is_kept:
                return result
        for name in self.observed:
            if self.trace.outputs[name] is node:
                own, allowed = self.observed[name], cast(result, dtype)
                is_right = (allowed.low <= own) & (own <= allowed.high) & ~allowed.is_open
                return Interval.of(own).where(is_right, result)
        return result


def _if_kept(x: Interval, dtype: torch.dtype, is_kept: bool | None) -> Interval:
    return x if is_kept is False else cast(x, dtype) if is_kept else x.hull(cast(x, dtype))


def _is_float(node: Node) -> bool:
    return example_of(node).dtype.is_floating_point


def _is_of_integers(node: Node) -> bool:
    return not any(map(_is_float, (node, *node.all_input_nodes)))


def _is_exact(node: Node, live: Mapping[Node, Any]) -> bool:
    """Whether it works on bits, or on integers for which no range is needed or to be had."""
    name = name_of(node)
    if name == "view" and isinstance(node.args[1], torch.dtype):
        return True
    if not _is_of_integers(node) or name in rules.MOVES or "empty" in name:
        return False
    operands = [live[each] for each in node.all_input_nodes]
    # A count of comparisons is a range, but a sum of shifted codes is not.
    has_gaps = any(
        isinstance(x, Choices) and (x.high - x.low >= len(x.each)).any() for x in operands
    )
    has_range = name in rules.OTHERS and not _is_pointwise(node) and not has_gaps
    return not has_range or all(is_certain(x).all() for x in operands)


def _rounds_to_half(node: Node) -> bool:
    result = node.meta["val"] if node.op == "call_function" else None
    if not isinstance(result, torch.Tensor) or result.dtype not in _HALVES:
        return False
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    has_number = any(isinstance(each, float) for each in node.args)
    dtypes = {example_of(each).dtype for each in node.all_input_nodes if _is_float(each)}
    return name_of(source) not in rules.SELECTIONS or has_number or dtypes != {result.dtype}


def _narrowed_operands(node: Node) -> dict[int, torch.dtype]:
    """Beside 16-bit tensors, only some of torch's kernels round a number or a 0-d tensor."""
    examples = [example_of(each) for each in node.all_input_nodes if _is_float(each)]
    dtypes = {each.dtype for each in examples if each.ndim} or {each.dtype for each in examples}
    if name_of(node) not in rules.ELEMENTWISE or len(dtypes) != 1 or not dtypes <= set(_HALVES):
        return {}
    (dtype,) = dtypes

    def is_wider(operand: object) -> bool:
        if isinstance(operand, Node):
            return example_of(operand).dtype != dtype
        return (
            isinstance(operand, int | float) and torch.tensor(operand).to(dtype).item() != operand
        )

    return {place: dtype for place, operand in enumerate(node.args) if is_wider(operand)}


def _as_ranges(arguments: Any, live: Mapping[Node, Any]) -> Any:
    def as_range(each: Any) -> Any:
        if isinstance(each, Node):
            return live[each]
        return number(each) if isinstance(each, int | float) else each

    return map_aggregate(arguments, as_range)


def _as_tensor(node: Node, values: Array) -> torch.Tensor:
    return torch.tensor(values).to(example_of(node).dtype)


def _with_indices_as_tensors(node: Node, live: Mapping[Node, Any]) -> list[Any]:
    def index(each: Node) -> torch.Tensor:
        if not is_certain(live[each]).all():
            raise NoRule(f"These indices depend on a near tie; {_WAYS_ROUND['argmax']}.")
        return _as_tensor(each, live[each].value)

    indices = {
        "index": 1,
        "index_put": 1,
        "embedding": 1,
        "index_select": 2,
        "gather": 2,
        "scatter": 2,
    }
    return [
        map_arg(each, index if place == indices.get(name_of(node)) else live.__getitem__)
        for place, each in enumerate(node.args)
    ]


def _is_pointwise(node: Node) -> bool:
    target: Any = node.target
    return torch.Tag.pointwise in target.tags or name_of(node) in ("_to_copy", "copy")


def _exactly(node: Node, live: Mapping[Node, Any]) -> Any:
    """Integers and bits are computed by torch, for each choice that the operands leave."""
    target: Any = node.target
    operands = node.all_input_nodes

    def run(*arrays: Array) -> Any:
        tensors = dict(zip(operands, map(_as_tensor, operands, arrays), strict=True))
        given, more = map_arg((node.args, node.kwargs), tensors.__getitem__)
        results = target(*given, **{**more, "device": "cpu"} if "device" in more else more)
        is_one = isinstance(results, torch.Tensor)
        return values_in(results) if is_one else [values_in(each) for each in results]

    # A float's bits exist only after the rounding to its type.
    held = [cast(live[n], example_of(n).dtype) if _is_float(n) else live[n] for n in operands]
    if all(is_certain(x).all() and not np.isnan(x.low).any() for x in held):
        results = run(*(x.value for x in held))
        return (
            list(map(Interval.of, results)) if isinstance(results, list) else Interval.of(results)
        )
    keeps_places = name_of(node) == "view" and shape_of(operands[0]) == shape_of(node)
    if not (keeps_places or _is_pointwise(node)):
        raise NoRule(f"{target} needs operands that are certain; return those as an output.")
    choices = [
        _neighbours(x, n) if _is_float(n) else choices_of(x)
        for n, x in zip(operands, held, strict=True)
    ]
    result = combined(run, [x.value for x in held], choices)
    if _is_float(node):
        # The results were sorted as numbers, in which the two zeros are one.
        floats = Interval(result.value, result.low, result.high)
        either = floats.where(is_certain(held[0]), floats.with_either_zero())
        return either.open_where(np.isnan(result.high) & ~is_certain(held[0]))
    whole = cast(result, example_of(node).dtype)
    return Choices(whole.value, whole.low, whole.high, result.each)


def _neighbours(x: Interval, node: Node) -> Array:
    """A float's two ends, unless there are values between them. NaN has many patterns of bits."""
    middle = cast(Interval.of((x.low + x.high) / 2), example_of(node).dtype).value
    return np.where((middle == x.low) | (middle == x.high), np.stack([x.low, x.high]), np.nan)
