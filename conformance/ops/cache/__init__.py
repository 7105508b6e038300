"""Writing tokens to a paged KV cache, and reading them back."""
