"""The interval type, and the range that float32 arithmetic may give for each operation."""
