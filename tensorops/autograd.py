"""Importing this registers the operator that exported PyTorch programs call."""

from .api.autograd import operator  # noqa: F401
