"""Paged KV caches: where each item of a token lies."""
