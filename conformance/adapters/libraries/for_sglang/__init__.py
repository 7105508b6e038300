"""SGLang's kernels, through the Python functions of its `sgl_kernel` package."""
