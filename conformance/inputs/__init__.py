"""What kernels are fed."""
