"""Adapters for installed libraries."""
