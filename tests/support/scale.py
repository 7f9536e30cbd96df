"""TENSOROPS_STRESS=1 runs the fuzzers and the stress tests at their full size, which takes minutes."""

import os


def scaled(quick, full):
    return full if os.environ.get("TENSOROPS_STRESS") else quick
