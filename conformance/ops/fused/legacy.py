"""TEMPORARY: registers the unconverted contracts."""

# mypy: ignore-errors
from dataclasses import replace

from bitparity.conformance.core.legacy import register_old
from bitparity.conformance.core.suspect import suspects_for
from bitparity.conformance.ops.fused.operands import Fused
from bitparity.conformance.ops.fused.suspects import fused_suspects
from bitparity.conformance.ops.fused.table import OPERATIONS, fused_contract, fused_fields
from bitparity.conformance.ops.quantize.suspects import with_ways_read_again

register_old("fused", fused_contract, fused_fields, OPERATIONS.keys)
suspects_for.register(
    Fused,
    lambda c: with_ways_read_again(
        c,
        fused_suspects(c),
        c.quantizer.way_state if hasattr(c, "quantizer") else None,
        lambda each, state: replace(each, quantizer=replace(each.quantizer, way_state=state)),
    ),
)
from bitparity.conformance.ops.fused.cast import FusedCast
from bitparity.conformance.ops.fused.of_codes import CastBack

suspects_for.register(CastBack, fused_suspects)
suspects_for.register(FusedCast, fused_suspects)
