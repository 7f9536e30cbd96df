"""The engines. None knows of another."""

from . import cpu, cublas, cutensor, kernels
from .base import Engine

# The planner asks them in this order.
ENGINES = {engine.name: engine for engine in (kernels.ENGINE, cublas.ENGINE, cutensor.ENGINE, cpu.ENGINE)}


def engines_on(is_gpu: bool) -> list[Engine]:
    return [engine for engine in ENGINES.values() if engine.is_gpu == is_gpu]
