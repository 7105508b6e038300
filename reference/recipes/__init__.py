"""Quantisation recipes as data, and the arithmetic that runs them."""
