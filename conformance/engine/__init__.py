"""Running checks on a kernel, and what becomes of their results."""
