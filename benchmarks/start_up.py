"""Print the seconds that a process with PyTorch takes to import an einsum, and to run it forward and backward once.

    python benchmarks/start_up.py tensorops cuda

This script cannot use the shared clock, since importing that would import tensorops before the timing starts.
"""

import importlib
import subprocess
import sys
import time
from importlib.util import find_spec

import torch
from programs import Einsum


def einsum_of(library: str) -> Einsum:
    """The function that stands in for torch.einsum: `library`'s front for PyTorch if it has one."""
    has_front = library != "torch" and find_spec(f"{library}.torch")
    return importlib.import_module(f"{library}.torch" if has_front else library).einsum


def in_new_process(library: str, device: str) -> float:
    return float(subprocess.check_output([sys.executable, __file__, library, device]))


def main(library: str, device: str) -> None:
    tiny = torch.ones(2, 2, device=device, requires_grad=True)

    def finish(product: torch.Tensor) -> None:
        product.sum().backward()
        tiny.grad.cpu()  # The copy waits for the device.

    finish(tiny @ tiny)  # PyTorch's own start is not counted.
    start = time.perf_counter()
    finish(einsum_of(library)("ij,jk", tiny, tiny))
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
