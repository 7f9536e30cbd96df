"""Frozen values. Only process_limits.py looks outside, at /proc and /sys."""
