"""Surfaces as flat arrays, and the spatial index that is derived from them."""
