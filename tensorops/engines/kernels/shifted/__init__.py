"""The kernels before and after the ordinary product that stands in for one in log-sum-exp."""

from dataclasses import dataclass

from ....core.formulas import pack, reciprocal
from ....core.problem import Problem
from ....core.units import ceil_div
from ..common import printing
from ..common.spec import KernelSpec

_THREADS, _MAX_BLOCKS, _RANKS = 256, 2**20, (8, 52)


@dataclass(frozen=True)
class Shifted:
    """With two inputs it takes exponentials, and with five logarithms."""

    least_product: float = 0.0

    def workspace_bytes(self, problem: Problem) -> int:
        return 0

    def specs(self, problem: Problem) -> list[KernelSpec]:
        outputs, terms, tensors = problem.volume(problem.kept), problem.volume(problem.summed), problem.tensors
        modes, words = problem.kept + problem.summed, [outputs, terms, len(problem.kept), len(problem.summed)]
        for mode in modes:
            words += problem.extents[mode], *reciprocal(problem.extents[mode]), *(t.strides[mode] for t in tensors)
        wide = max(outputs, terms) >= 2**30 or printing.needs_wide_indices(problem, problem.extents)
        types = zip(("A", "B", "Out"), (tensors[0], tensors[1], problem.output))
        source = (
            printing.prelude(problem, wide)
            + "".join(f"using {name} = {printing.C_TYPES[tensor.dtype]};\n" for name, tensor in types)
            + printing.constants("constexpr int", TENSORS=len(tensors), RANK=min(r for r in _RANKS if r >= len(modes)))
            + f"constexpr Sum LEAST_PRODUCT = {self.least_product!r};\n"
            + printing.header("shifted/shifted")
        )
        shape = pack("2q2i" + f"q2I{len(tensors)}q" * len(modes), words)
        blocks = min(ceil_div(outputs, _THREADS), _MAX_BLOCKS)
        return [KernelSpec("shifted", source, blocks, _THREADS, 0, tuple(range(len(tensors))), shape)]
