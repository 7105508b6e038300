"""Bit-exact models of how tensor cores add up products."""
