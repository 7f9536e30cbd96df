"""One contraction on the workers of a Dask cluster. Dask does the scheduling, and redoes what a lost worker held."""

import itertools
import warnings
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from ..arrays import HOST, NUMPY, ArrayInfo, read_one, to_host
from ..builder.compiler import Compiler
from ..builder.definition import definition_of
from ..builder.options import checked
from ..builder.placement import can_take_host_arrays
from ..core import dtypes, notation
from ..core.errors import OptionError
from ..core.layout import Layout
from ..core.options import Options
from ..core.problem import Scaling
from ..core.semirings import ORDINARY, UFUNCS
from ..core.target import CPU
from ..core.units import ceil_div
from ..cuda.device import device_count
from ..planner.planning import find_paths
from ..planner.request import Request
from ..planner.slices.sizes import Sizes, Slicer
from . import contraction

_SLICES_PER_WORKER, _FAN_IN = 4, 4
_NETWORK_BYTES_PER_SECOND = 1e9
# Of the operands' slices and the intermediates in one task.
_TASK_BYTES = 2**30


def contract(
    subscripts: Any,
    /,
    *operands: Any,
    client: Any,
    dtype: Any = None,
    casting: str = "safe",
    optimize: Any = "auto",
    memory_limit: int | str | None = None,
    precision: str = "full",
    device: str = "auto",
    semiring: str = ORDINARY,
) -> Any:
    """einsum of NumPy and Dask arrays, in slices on the workers of a `distributed.Client`. Returns a NumPy array.

    With `device="auto"` a worker uses one GPU of its host if there is any. `memory_limit` holds on each worker.
    """
    if not hasattr(client, "nthreads"):
        raise OptionError(f"client must be a distributed.Client, from the extra 'distributed', not {client!r:.80}")
    import dask
    import dask.array

    written, operands = notation.split_arguments(subscripts, operands)
    arrays = [
        x if isinstance(x, dask.array.Array) else read_one(x)[0] if isinstance(x, np.ndarray) else to_host(x)
        for x in operands
    ]
    for position, array in enumerate(arrays):
        if np.isnan(array.shape).any():
            raise OptionError(f"operand {position} has unknown extents; call its compute_chunk_sizes() first")
    placed = [ArrayInfo(NUMPY, Layout.dense(array.shape, dtypes.name_of(array.dtype)), HOST) for array in arrays]
    given = Options(dtype, casting, "C", optimize, memory_limit, precision, device, semiring=semiring)
    compiler = Compiler(definition_of(written, checked(given, len(placed)), placed, False))
    request = compiler.request(placed, None, HOST, Scaling.NONE)
    path = find_paths(request, compiler.options.optimize)[0]

    ranks = _ranks(client.nthreads())
    slicer = Slicer(replace(request, moved=tuple(range(len(arrays) + 1))), path, CPU, _NETWORK_BYTES_PER_SECOND)
    sizes = slicer.at_least(_SLICES_PER_WORKER * max(1, len(ranks)), slicer.within(_TASK_BYTES, False), slack=np.inf)
    options = {"optimize": path, "memory_limit": memory_limit, "precision": precision, "semiring": semiring}
    job = dask.delayed(_Job(request, device, ranks, options), traverse=False, pure=False)
    blocks = [_blocks(array, term, sizes) for array, term in zip(arrays, request.terms)]

    counts = [max(1, ceil_div(extent, max(size, 1))) for extent, size in zip(request.extents, sizes)]
    partials = defaultdict(list)
    for place in itertools.product(*map(range, counts)):
        parts = [
            grid[tuple(min(place[m], n - 1) for m, n in zip(term, grid.shape))]
            for grid, term in zip(blocks, request.terms)
        ]
        partials[tuple(place[mode] for mode in request.output)].append(dask.delayed(_Job.run)(job, *parts))

    totals = []
    for terms in partials.values():
        while len(terms) > 1:
            terms = [
                dask.delayed(_total)(request.reduce, *terms[n : n + _FAN_IN]) for n in range(0, len(terms), _FAN_IN)
            ]
        totals += terms
    with warnings.catch_warnings():
        # Scattered data would be lost with its worker. In the graph, the scheduler can send it again.
        warnings.filterwarnings("ignore", "Sending large graph")
        futures = client.compute(totals, optimize_graph=False)
    result = np.empty(request.result.shape, dtypes.to_numpy(request.result.dtype))
    for place, future in zip(partials, futures):
        index = tuple(slice(n * sizes[mode], (n + 1) * sizes[mode]) for n, mode in zip(place, request.output))
        with np.errstate(all="ignore"):
            result[index] = future.result()
    return NUMPY.finish(result)


def _ranks(workers: Mapping[str, int]) -> dict[str, int]:
    """Each worker's place among those of its host."""
    hosts: dict[str, list[str]] = defaultdict(list)
    for address in sorted(workers):
        hosts[address.rpartition(":")[0]].append(address)
    return {address: rank for addresses in hosts.values() for rank, address in enumerate(addresses)}


def _blocks(array: Any, term: Sequence[int], sizes: Sizes) -> np.ndarray:
    """A grid of tasks, one for each slice of the array, however many slices of the contraction read it."""
    import dask.array

    chunks = tuple(max(1, min(sizes[mode], extent)) for mode, extent in zip(term, array.shape))
    if isinstance(array, np.ndarray):
        array = dask.array.from_array(array, chunks, name=False)
    return array.rechunk(chunks).to_delayed(optimize_graph=False)


class _Job:
    def __init__(self, request: Request, device: str, ranks: dict[str, int], options: dict[str, Any]) -> None:
        self._terms, self._output, self._dtype = request.terms, request.output, request.dtype
        self._device, self._ranks, self._options = device, ranks, options

    def _own_device(self) -> str:
        from distributed import get_worker

        if self._device not in ("auto", "cuda") or dtypes.part_size(self._dtype) > 8 or not device_count():
            return self._device
        address = get_worker().address
        index = self._ranks.get(address, zlib.crc32(address.encode())) % device_count()
        return f"cuda:{index}" if self._device == "cuda" or can_take_host_arrays(index) else "cpu"

    def run(self, *parts: Any) -> np.ndarray:
        """Partial results of 16-bit floats stay in float32."""
        operands = [NUMPY.read(part)[0] for part in parts]
        extents = notation.extents_of(self._terms, [operand.shape for operand in operands])
        out = np.empty([extents[mode] for mode in self._output], dtypes.to_numpy(dtypes.arithmetic(self._dtype)))
        arguments = (*itertools.chain(*zip(operands, self._terms)), self._output)
        return contraction.contract(
            *arguments, out=out, dtype=self._dtype, casting="unsafe", device=self._own_device(), **self._options
        )


@np.errstate(all="ignore")
def _total(operator: str, *partials: np.ndarray) -> np.ndarray:
    return reduce(UFUNCS[operator], partials)
