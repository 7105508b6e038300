"""The record of a run, and what is derived from records alone."""
