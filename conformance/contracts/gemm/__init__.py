"""The `gemm/<kind>` contracts."""
