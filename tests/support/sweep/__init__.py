"""Seeded random problems with special values, long sums and every option, against a reference in long double."""
