"""SGLang's kernels, through the Python functions that its layers call."""
