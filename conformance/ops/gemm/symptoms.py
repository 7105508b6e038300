"""What a GEMM's outputs show: the values on which it fails, a gain, or another accumulation."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.ports import INT32
from bitparity.conformance.core.suspect import (
    Clues,
    Suspect,
    ValueClass,
    measured_suspects,
    value_classes,
)
from bitparity.conformance.judging.judge import Comparison, correct_outputs, judge
from bitparity.conformance.ops.cast.symptoms import INFINITY_TEXT, NAN_TEXT
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.sums.epilogue import as_values
from bitparity.conformance.ops.gemm.sums.finding import (
    Sample,
    declaration,
    fitting,
    known_summations,
)
from bitparity.conformance.ops.gemm.sums.problem import Problem
from bitparity.conformance.ops.gemm.sums.summation import Summation, generation_of
from bitparity.conformance.ops.gemm.suspects import with_faulty_epilogue
from bitparity.conformance.ops.suspects import convention
from bitparity.reference.base.arrays import Array
from bitparity.reference.bounds.sums import Held

# A failing call: its inputs, and the verdict on its product.
Call = tuple[Inputs, Comparison]

_SAMPLE_SIDE = 8
_SPARE_BITS = 7
# Ordinary outputs are about 1. If one above this becomes zero, no underflow did that.
_SMALL = 2.0**-10
# Some gain fits any one output.
_LEAST_SLOPES = 3
# How far the gain of one output may be from the measured one, as a share of its distance from 1.
_GAIN_SPREAD = 1 / 16


class _WiderPartialSums(Summation):
    """They keep several more bits than their type has."""

    def partial_sums(self, problem: Problem) -> Held:
        held = super().partial_sums(problem)
        return replace(held, bits=held.bits + _SPARE_BITS)


@value_classes.register
def _of_product(contract: Gemm, inputs: Inputs) -> Iterator[ValueClass]:
    """The outputs that such a value takes part in."""
    signature = contract.signature
    if len(signature.outputs) > 1:
        return
    along_k = signature.along(len(signature.dims) - 1)
    for cause, text, holds in (("nan", NAN_TEXT, np.isnan), ("infinity", INFINITY_TEXT, np.isinf)):
        rows, columns = (
            holds(inputs[name].astype(np.float32)).any(along_k[name][0])
            for name in signature.input_names[:2]
        )
        yield ValueClass(cause, text, np.expand_dims(rows, -1) | np.expand_dims(columns, -2))


@measured_suspects.register
def _in_sums(contract: Gemm, clues: Clues) -> Iterator[Suspect]:
    """A looser rule proves little by passing some outputs, so it must pass them all."""
    product, explains_all = contract.signature.outputs[0].name, clues.explains_all
    calls = [(inputs, each) for inputs, each in clues.failing if each.output == product]
    if not calls:
        return
    yield from _gain(contract, calls)
    yield from _underflow(contract, calls[0][1])
    inputs = calls[0][0]
    if contract.summed_dtype(inputs) == np.int8:
        suspects = _in_floats(contract)
    else:
        suspects = chain(
            _other_models(contract, calls), _looser_rules(contract, inputs, explains_all)
        )
    yield from islice(filter(explains_all, suspects), 1)


def _in_floats(contract: Gemm) -> Iterator[Suspect]:
    if contract.signature.outputs[0].format is not INT32:
        changed = replace(contract, summation=replace(contract.summation, accumulation="float32"))
        yield convention("accumulation", "float32", "it sums its integers in float32", changed)


def _gain(contract: Gemm, calls: Sequence[Call]) -> Iterator[Suspect]:
    """The slope of the wrong outputs against what the products contribute to them."""
    slopes = []
    silent = with_faulty_epilogue(contract, gains=(0.0,))
    epilogue = contract.epilogue
    for inputs, each in calls:
        rest = np.zeros_like(each.actual)
        if epilogue.accumulate or (epilogue.bias and not epilogue.gradient):
            addends = {each.output: correct_outputs(silent, inputs)[each.output]}
            rest = judge(silent, inputs, addends)[0].actual
        got, wanted, rest = (
            as_values(codes[each.wrong], each.format)
            for codes in (each.actual, each.expected, rest)
        )
        with np.errstate(all="ignore"):
            slope = (got - rest) / (wanted - rest)
        sizes = np.abs(wanted)[np.isfinite(slope)]
        if sizes.size:
            slopes.append(slope[np.isfinite(slope)][sizes >= np.median(sizes)])
    if sum(map(len, slopes)) < _LEAST_SLOPES:
        return
    ordered = np.sort(np.concatenate(slopes))
    trimmed = ordered[len(ordered) // 20 : len(ordered) - len(ordered) // 20]
    gain = 1 + float(f"{trimmed.mean() - 1:.2g}")
    if gain != 0 and abs(gain - 1) > 2.0**-16:
        spread = abs(gain - 1) * _GAIN_SPREAD
        scaling = with_faulty_epilogue(contract, gains=(gain - spread, gain + spread))
        text = f"every sum is multiplied by about {gain:.6g}"
        yield Suspect("gain-error", "gain", text, scaling)


def _underflow(contract: Gemm, each: Comparison) -> Iterator[Suspect]:
    """The largest output that became zero shows the step of a sum that has no lower exponent."""
    got, wanted = (as_values(x[each.wrong], each.format) for x in (each.actual, each.expected))
    lost = np.abs(wanted[(got == 0) & np.isfinite(wanted)]).max(initial=0)
    if not 0 < lost < _SMALL:
        return

    def in_steps(to_whole: Callable[[Array], Array], step: float, values: Array) -> Array:
        return to_whole(np.asarray(values, np.float64) / step) * step

    exponent = math.ceil(math.log2(lost))
    for to_whole, power in ((np.trunc, exponent), (np.rint, exponent + 1)):
        text = (
            f"its outputs are multiples of 2**{power}, as when its sums are held so small that "
            "they underflow"
        )
        coarse = with_faulty_epilogue(contract, spoil=partial(in_steps, to_whole, 2.0**power))
        yield Suspect("sums-underflow", "sum", text, coarse)


def _other_models(contract: Gemm, calls: Sequence[Call]) -> Iterator[Suspect]:
    samples = []
    for inputs, each in calls:
        own, codes = contract.fullest_product(inputs, each.actual)
        _, wrong = contract.fullest_product(inputs, each.wrong)
        worst = (np.argsort(-wrong.sum(axis=axis))[:_SAMPLE_SIDE] for axis in (1, 0))
        samples.append(Sample.at(contract.product_of(own), codes, *worst))
    declared, operands = contract.summation, contract.summed_dtype(calls[0][0])
    found = fitting(known_summations(declared, operands), samples)
    local = f"{generation_of(declared.device)}."
    for summation in sorted(found, key=lambda each: not str(each.accumulation).startswith(local)):
        declare = declaration(summation, declared)
        text = f"it sums as {summation.accumulation} does: {summation.describe(operands)}"
        cause = ",".join(f"{name}={value}".lower() for name, value in declare.items())
        yield Suspect(cause, "sum", text, replace(contract, summation=summation), declare=declare)


def _looser_rules(
    contract: Gemm, inputs: Inputs, explains_all: Callable[[Suspect], bool]
) -> Iterator[Suspect]:
    declared, operands = contract.summation, contract.summed_dtype(inputs)
    if declared.fixes_bits(operands):
        text = "its sums are as exact as the declared model's, but in another order"
        anyhow = replace(contract, summation=replace(declared, split_k=None))
        yield convention("split_k", "any", text, anyhow)
    if declared.split_k_dtype == "float32":
        own = ["input"] if contract.signature.takes_values else []
        for held in (*own, "float16", "bfloat16"):
            words = "its input's 16-bit type" if held == "input" else held
            text = f"it holds partial sums in {words}, or loses as much as that would"
            summation = replace(declared, split_k=None, split_k_dtype=held)
            suspect = convention(
                "split_k_dtype", held, text, replace(contract, summation=summation)
            )
            # Errors that a far wider type would allow have another cause.
            wider = replace(contract, summation=_WiderPartialSums(**vars(summation)))
            if explains_all(replace(suspect, contract=wider)):
                return
            yield suspect
