"""One call, from arrays to a result."""
