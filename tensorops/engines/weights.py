"""Weights of the cost model's terms, written by benchmarks/fit_costs.py."""

WEIGHTS: dict[str, dict[str, float]] = {}
