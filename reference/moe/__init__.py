"""Mixtures of experts: routing, sorting by expert, the experts themselves and their sum."""
