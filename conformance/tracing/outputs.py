"""Between an evaluation and the judge: a kernel's codes on the way in, `Allowed` on the way out."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch.fx import Node

from bitparity.conformance.core.allowed import Allowed
from bitparity.conformance.core.codes import values_of
from bitparity.conformance.core.options import dtype_name
from bitparity.conformance.core.ports import INT32
from bitparity.conformance.tracing.choices import Choices
from bitparity.conformance.tracing.evaluation import Evaluation, Kept
from bitparity.conformance.tracing.graph import Trace
from bitparity.conformance.tracing.nodes import example_of
from bitparity.conformance.tracing.options import TracedOptions
from bitparity.reference.base.arrays import Array
from bitparity.reference.base.errors import InputError
from bitparity.reference.formats.table import Format, get_format

# These are judged as int32.
OTHER_INTEGERS = (torch.bool, torch.int16, torch.int32, torch.int64)


def evaluation_of(
    trace: Trace,
    inputs: Mapping[str, Array],
    codes: Mapping[str, Array],
    options: TracedOptions,
    device: str = "cpu",
) -> Evaluation:
    """`codes` are the kernel's outputs, or some of them. `device` is where it ran."""
    formats = {name: format_of(name, trace.outputs[name]) for name in codes}
    observed = {
        name: each if formats[name].kind == "integer" else values_of(formats[name], each)
        for name, each in codes.items()
    }
    return Evaluation(trace, inputs, observed, options, device)


def allowed_by(evaluation: Evaluation, kept: Kept) -> Iterator[Allowed]:
    for name, x in evaluation.outputs(kept).items():
        format = format_of(name, evaluation.trace.outputs[name])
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


def format_of(name: str, node: Node) -> Format:
    dtype = example_of(node).dtype
    if dtype == torch.float64:
        raise InputError(f"the function's {name} is float64; cast it to the dtype of the kernel's.")
    return INT32 if dtype in OTHER_INTEGERS else get_format(dtype_name(dtype))
