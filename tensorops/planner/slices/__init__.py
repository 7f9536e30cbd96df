"""Cutting a request that is too large into slices."""
