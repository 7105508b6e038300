"""Mixtures of experts: routing, sorting by expert, the whole layer, and its last sum."""
