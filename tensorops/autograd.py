"""Importing this registers the operator that exported PyTorch programs call."""

from .api import autograd  # noqa: F401
