"""Number formats, and the casts between them and values."""
