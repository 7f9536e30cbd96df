"""Contractions with indexed axes, as frozen values: their notation, and the loops that run one step of them."""
