"""What users call, and handing a call to PyTorch when it must see it."""
