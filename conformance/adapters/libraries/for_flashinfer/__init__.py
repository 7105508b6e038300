"""FlashInfer's kernels in CUDA, cuTile and Triton. Those in CuTe DSL are not called."""
