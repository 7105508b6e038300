"""TEMPORARY: registers the unconverted contracts."""

# mypy: ignore-errors
from bitparity.conformance.core.legacy import register_old
from bitparity.conformance.core.suspect import suspects_for
from bitparity.conformance.ops.quantize.contract import Quantize
from bitparity.conformance.ops.quantize.dequantize import Dequantize
from bitparity.conformance.ops.quantize.suspects import dequantize_suspects, quantize_suspects
from bitparity.conformance.ops.quantize.way_suspects import with_ways_read_again
from bitparity.reference.recipes.table import RECIPES

register_old("quantize", Quantize, Quantize.fields_from, RECIPES.keys)
register_old("dequantize", Dequantize, Dequantize.fields_from, RECIPES.keys)
suspects_for.register(Quantize, lambda c: with_ways_read_again(c, quantize_suspects(c)))
suspects_for.register(Dequantize, dequantize_suspects)
