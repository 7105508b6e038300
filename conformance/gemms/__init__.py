"""How a GEMM is judged: its sum, its epilogue, and the sample of a large product."""
