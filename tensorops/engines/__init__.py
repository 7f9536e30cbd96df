"""The engines. None knows of another."""

from . import cpu, cublas, cutensor, kernels
from .base import Engine

ENGINES: dict[str, Engine] = {"cutensor": cutensor, "cublas": cublas, "kernels": kernels, "cpu": cpu}
GPU_ENGINES = ("kernels", "cublas", "cutensor")
