"""TEMPORARY: registers the unconverted contracts."""

# mypy: ignore-errors
from bitparity.conformance.core.legacy import register_old
from bitparity.conformance.core.suspect import suspects_for
from bitparity.conformance.ops.stats.contract import Statistics
from bitparity.conformance.ops.stats.suspects import statistics_suspects

register_old("stats", Statistics, Statistics.fields_from, lambda: ["tensor"])
suspects_for.register(Statistics, statistics_suspects)
