"""A program as plain data."""
