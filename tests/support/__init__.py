"""What the tests share: random problems, arrays of each kind, and GPU programs run on the host."""
