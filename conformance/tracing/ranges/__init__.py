"""Interval arithmetic on float64 tensors, so that it runs wherever a call's tensors are."""
