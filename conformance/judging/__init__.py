"""The judge, which compares a kernel's outputs with what its contract allows."""
