"""Inputs and sizes for any function, from an example of its arguments."""
