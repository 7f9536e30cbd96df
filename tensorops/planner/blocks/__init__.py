"""Planning a contraction of block-sparse tensors, by operations on whole tables of blocks. See docs/blocks.md."""
