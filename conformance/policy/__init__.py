"""Precision policies in TransformerEngine's debug format, for any torch model."""

from bitparity.conformance.policy.live_check import LiveCheck
from bitparity.conformance.policy.quantizing import QuantizedTensor, Quantizer
from bitparity.conformance.policy.routing import Policy
from bitparity.conformance.policy.saving import TensorSaver

__all__ = ["LiveCheck", "Policy", "QuantizedTensor", "Quantizer", "TensorSaver"]
