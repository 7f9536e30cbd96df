"""A whole function as plain data. docs/functions.md explains the words."""
