"""From a function, an example and a kernel's keywords to a contract."""

from collections.abc import Mapping
from typing import Any

# These register the shapes and the suspects.
import bitparity.conformance.tracing.examples.shapes
import bitparity.conformance.tracing.suspects.search  # noqa: F401
from bitparity.conformance.tracing.contract import FunctionOptions, Traced
from bitparity.conformance.tracing.examples.arguments import Function, name_of_function
from bitparity.conformance.tracing.examples.contract import ExampleOptions
from bitparity.conformance.tracing.examples.example import Example
from bitparity.conformance.tracing.examples.same_bits import SameBits
from bitparity.conformance.tracing.examples.signature import ExampleSignature
from bitparity.conformance.tracing.examples.survey import Survey

__all__ = ["SameBits", "Traced", "same_bits_contract", "traced_contract"]


def traced_contract(
    function: Function, example: object, options: Mapping[str, Any], declared: Mapping[str, Any]
) -> Traced:
    name = f"function/{name_of_function(function)}"
    chosen = FunctionOptions.read(name, options)
    survey = Survey(Example(function, example), declared, counts_steps=callable(example))
    return Traced(name=name, options=chosen, example_signature=ExampleSignature.of(survey))


def same_bits_contract(
    old: Function,
    example: object,
    options: Mapping[str, Any],
    declared: Mapping[str, Any],
    device: str | None,
) -> SameBits:
    name = f"same_bits/{name_of_function(old)}"
    chosen = ExampleOptions.read(name, options)
    survey = Survey(Example(old, example, device), declared, counts_steps=False)
    return SameBits(name=name, options=chosen, example_signature=ExampleSignature.of(survey))
