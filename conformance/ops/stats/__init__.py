"""`stats/`: a tensor's statistics."""
