"""Suspects for a GEMM that are measured from its outputs: a gain, and another accumulation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from bitparity.conformance.core.plan import Inputs
from bitparity.conformance.core.suspect import Suspect
from bitparity.conformance.judging.judge import Comparison
from bitparity.conformance.ops.gemm.base import Gemm
from bitparity.conformance.ops.gemm.experts import fullest_product
from bitparity.conformance.ops.gemm.sums.epilogue import INT32, as_values
from bitparity.conformance.ops.gemm.sums.fitting import (
    Sample,
    declaration,
    fitting,
    known_summations,
)
from bitparity.conformance.ops.gemm.sums.summation import generation_of
from bitparity.conformance.ops.suspects import convention

# A failing call: its inputs, and the verdict on its product.
Call = tuple[Inputs, Comparison]

_SAMPLE_SIDE = 8
_SPARE_BITS = 7
# How far the gain of one output may be from the measured one, as a share of its distance from 1.
_GAIN_DOUBT = 1 / 16


def sum_suspects(
    contract: Gemm, calls: Sequence[Call], explains_all: Callable[[Suspect], bool]
) -> Iterator[Suspect]:
    """A looser rule proves little by passing some outputs, so it must pass them all."""
    if not calls:
        return
    yield from _gain(contract, calls)
    inputs = calls[0][0]
    if contract.summed_dtype(inputs) == np.int8:
        suspects = _in_floats(contract, inputs)
    else:
        suspects = chain(
            _other_models(contract, calls), _looser_rules(contract, inputs, explains_all)
        )
    yield from islice(filter(explains_all, suspects), 1)


def _in_floats(contract: Gemm, inputs: Inputs) -> Iterator[Suspect]:
    if contract.out_format(inputs) is not INT32:
        changed = replace(contract, summation=replace(contract.summation, accumulation="float32"))
        yield convention("accumulation", "float32", "it sums its integers in float32", changed)


def _gain(contract: Gemm, calls: Sequence[Call]) -> Iterator[Suspect]:
    """The slope of the wrong outputs against what the products contribute to them."""
    slopes = []
    silent = replace(contract, epilogue=replace(contract.epilogue, gain=(0.0, 0.0)))
    for inputs, each in calls:
        rest = np.zeros_like(each.actual)
        if contract.epilogue.adds:
            rest = silent.judge(inputs, {each.output: silent.answer(inputs)[each.output]})[0].actual
        got, wanted, rest = (
            as_values(codes[each.wrong], each.format)
            for codes in (each.actual, each.expected, rest)
        )
        with np.errstate(all="ignore"):
            slope = (got - rest) / (wanted - rest)
        sizes = np.abs(wanted)[np.isfinite(slope)]
        if sizes.size:
            slopes.append(slope[np.isfinite(slope)][sizes >= np.median(sizes)])
    if not slopes:
        return
    ordered = np.sort(np.concatenate(slopes))
    trimmed = ordered[len(ordered) // 20 : len(ordered) - len(ordered) // 20]
    gain = 1 + float(f"{trimmed.mean() - 1:.2g}")
    if gain != 0 and abs(gain - 1) > 2.0**-16:
        doubt = abs(gain - 1) * _GAIN_DOUBT
        epilogue = replace(contract.epilogue, gain=(gain - doubt, gain + doubt))
        text = f"every sum is multiplied by about {gain:.6g}"
        yield Suspect("gain-error", "gain", text, replace(contract, epilogue=epilogue))


def _other_models(contract: Gemm, calls: Sequence[Call]) -> Iterator[Suspect]:
    samples = []
    for inputs, each in calls:
        single, own, codes = fullest_product(contract, inputs, each.actual)
        wrong = fullest_product(contract, inputs, each.wrong)[2]
        worst = (np.argsort(-wrong.sum(axis=axis))[:_SAMPLE_SIDE] for axis in (1, 0))
        samples.append(Sample.of(single, own, codes, *worst))
    declared, operands = contract.summation, samples[0].product.operands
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
        own = ["input"] if contract.takes_values else []
        for held in (*own, "float16", "bfloat16"):
            words = "its input's 16-bit type" if held == "input" else held
            text = f"it holds partial sums in {words}, or loses as much as that would"
            summation = replace(declared, split_k=None, split_k_dtype=held)
            suspect = convention(
                "split_k_dtype", held, text, replace(contract, summation=summation)
            )
            # Errors that a far wider type would allow have another cause.
            wider = replace(contract, summation=replace(summation, spare_bits=_SPARE_BITS))
            if explains_all(replace(suspect, contract=wider)):
                return
            yield suspect
