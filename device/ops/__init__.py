"""The launchers of the in-tree kernels, on torch tensors."""
