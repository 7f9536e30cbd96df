"""Arrays of positions: checked once, and kept in the forms that kernels and loops read."""
