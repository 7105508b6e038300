"""Reducing a failure's arrays to the few numbers from which a report draws it."""
