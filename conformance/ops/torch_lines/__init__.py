"""Contracts' arithmetic on ordinary values, as lines of torch for the diagnosis to edit."""
