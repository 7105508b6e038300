"""Between an evaluation and the judge: a kernel's codes on the way in, `Allowed` on the way out."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch.fx import Node

from bitparity.conformance.core.allowed import Allowed
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.storage import squeezed
from bitparity.conformance.tracing.choices import Choices
from bitparity.conformance.tracing.evaluation import Evaluation, Kept
from bitparity.conformance.tracing.examples.signature import format_for
from bitparity.conformance.tracing.graph import Trace
from bitparity.conformance.tracing.nodes import example_of
from bitparity.conformance.tracing.options import TracedOptions
from bitparity.conformance.tracing.shown import way_out
from bitparity.reference.base.arrays import Array
from bitparity.reference.formats.table import Format


def evaluation_of(
    trace: Trace,
    inputs: Mapping[str, Array],
    codes: Mapping[str, Array],
    options: TracedOptions,
    device: str = "cpu",
) -> Evaluation:
    """`codes` are the kernel's outputs, or some of them. `device` is where it ran."""
    formats = {name: _format_of(name, trace.outputs[name]) for name in codes}
    observed = {
        name: each if formats[name].kind == "integer" else values_of(formats[name], each)
        for name, each in codes.items()
    }
    return Evaluation(trace, inputs, observed, options, device)


def as_traced(trace: Trace, outputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor] | None:
    """A kernel's tensors in the function's dtypes, if they plainly have those and its shapes."""
    found = {}
    for name, tensor in outputs.items():
        wanted = example_of(trace.outputs[name])
        are_codes = (
            tensor.dtype == torch.uint8 and wanted.is_floating_point() and wanted.itemsize == 1
        )
        found[name] = tensor.view(wanted.dtype) if are_codes else tensor
        if found[name].dtype != wanted.dtype or squeezed(tensor.shape) != squeezed(wanted.shape):
            return None
    return found


def allowed_by(evaluation: Evaluation, kept: Kept) -> Iterator[Allowed]:
    """In the order in which the function computes them, so a scale comes before its codes."""
    outputs, places = evaluation.trace.outputs, list(evaluation.trace.module.graph.nodes)
    intervals = evaluation.outputs(kept)
    for name in sorted(intervals, key=lambda name: places.index(way_out(outputs[name])[-1])):
        x = intervals[name]
        format = _format_of(name, evaluation.trace.outputs[name])
        if format.kind != "integer":
            yield Allowed.within(name, format, x, overflow="nonfinite")
            continue
        ends = (x.value, x.low, x.high)
        codes, low, high = (np.asarray(e.clip(*format.code_range), format.code_dtype) for e in ends)
        allowed = Allowed(name, format, codes, (low, high))
        if isinstance(x, Choices):
            is_listed = ~np.isnan(x.each).any(0) & (low != high)
            allowed = allowed.instead(is_listed, partial(_is_among, x.each))
        yield allowed


def _is_among(choices: Array, format: Format, codes: Array) -> Array:
    return np.asarray((codes == choices).any(0))


def _format_of(name: str, node: Node) -> Format:
    return format_for(name, example_of(node).dtype)
