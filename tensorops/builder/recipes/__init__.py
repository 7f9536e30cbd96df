"""Recipes: how to run every call of one structure, with its extents supplied at the call and nothing planned."""
