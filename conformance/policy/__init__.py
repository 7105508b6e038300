"""Precision policies in TransformerEngine's debug format, for any torch model."""

from bitparity.conformance.policy.layers import Policy
from bitparity.conformance.policy.quantizing import QuantizedTensor, Quantizer
from bitparity.conformance.policy.watchers import LiveCheck, TensorSaver

__all__ = ["LiveCheck", "Policy", "QuantizedTensor", "Quantizer", "TensorSaver"]
