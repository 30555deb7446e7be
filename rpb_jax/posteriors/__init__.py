"""Distributions over a model's parameters."""
