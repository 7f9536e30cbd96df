"""Many products of different sizes as one task. Both devices read these tables, and docs/blocks.md has the words."""
