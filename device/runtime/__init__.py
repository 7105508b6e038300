"""Targets, builds and their cache: what it takes to run a `.cu` file."""
