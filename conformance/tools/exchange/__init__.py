"""Checking a kernel outside Python: its inputs go out as files, and its outputs come back."""
