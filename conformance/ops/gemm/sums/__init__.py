"""How a GEMM is judged: its sums, under a model or a bound, and its epilogue."""
