"""One contraction on the workers of a Dask cluster. Dask does the scheduling, and redoes what a lost worker held."""

import itertools
import uuid
import warnings
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ..arrays import HOST, NUMPY, ArrayInfo, read_one, to_host
from ..builder.compiler import Compiler
from ..builder.definition import definition_of
from ..builder.options import checked
from ..builder.placement import can_take_host_arrays
from ..calls.dispatcher import dispatcher_for
from ..core import dtypes, notation
from ..core.errors import OptionError
from ..core.exponents import LOG10_2_HIGH, LOG10_2_LOW, Goal, ratio_of_powers
from ..core.layout import Layout
from ..core.options import Options, check_choice
from ..core.problem import Scaling
from ..core.semirings import ORDINARY, UFUNCS
from ..cuda.device import device_count
from ..planner.request import Request
from ..planner.slices.sizes import Sizes
from ..planner.slices.tasks import choose_tasks
from . import contraction

_FAN_IN = 4
# It takes any mantissa to 0, and fits the integers that ldexp takes.
_LARGEST_SHIFT = 2**12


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
    strip_exponent: bool = False,
    compute: bool = True,
) -> Any:
    """einsum of NumPy and Dask arrays, in slices on the workers of a `distributed.Client`. Returns a NumPy array.

    With `compute=False` it returns a Dask array, and nothing has run yet.
    With `device="auto"` a worker uses one GPU of its host if there is any. `memory_limit` holds on each worker.
    """
    if not hasattr(client, "nthreads"):
        raise OptionError(f"client must be a distributed.Client, from the extra 'distributed', not {client!r:.80}")
    check_choice("compute", compute, (False, True))
    import dask
    import dask.array
    import dask.utils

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
    given = given._replace(strip_exponent=strip_exponent)
    compiler = Compiler(definition_of(written, checked(given, len(placed)), placed, False))
    request = compiler.request(placed, None, HOST, Scaling.NONE)

    ranks, block_bytes = _ranks(client.nthreads()), dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    sizes, optimize = choose_tasks(request, compiler.options, len(ranks), np.inf if compute else block_bytes)
    options = {"optimize": optimize, "memory_limit": memory_limit, "precision": precision, "semiring": semiring}
    totals = _totals(_Job(request, device, ranks, options), request, arrays, sizes)
    if not strip_exponent:
        result = totals.astype(dtypes.to_numpy(request.result.dtype))
        return _fetched(client, [result])[0] if compute else result
    stripped = _with_one_exponent(totals)
    return tuple(_fetched(client, stripped)) if compute else stripped


def _totals(job: "_Job", request: Request, arrays: Sequence[Any], sizes: Sizes) -> Any:
    """A Dask array. Its tasks are written out only when it is computed, and only for the blocks that are wanted."""
    import dask.array

    summed = [
        mode for mode, extent in enumerate(request.extents) if sizes[mode] < extent and mode not in request.output
    ]
    pairs = [(_in_slices(array, term, sizes), term) for array, term in zip(arrays, request.terms)]
    chunks = dask.array.core.normalize_chunks(tuple(max(1, sizes[m]) for m in request.output), request.result.shape)
    # Without an annotation, Dask would write out all of these tasks in order to fuse them with the operands'.
    with dask.annotate(tensorops="slice"):
        # Each task's partial result is a block, with an axis of extent 1 for each summed mode that is cut.
        totals = dask.array.blockwise(
            partial(job.run, len(summed)),
            (*summed, *request.output),
            *itertools.chain(*pairs),
            name=f"run-{uuid.uuid4().hex}",
            adjust_chunks=dict.fromkeys(summed, 1) | dict(zip(request.output, chunks)),
            align_arrays=False,
            meta=np.empty((0,) * (len(summed) + len(chunks)), job.dtype),
        )
    add = partial(_total, request.reduce)
    for _ in summed:
        # The axis is dropped apart, since older versions of Dask cannot reduce pairs of numbers to a scalar.
        meta = np.empty((0,) * totals.ndim, job.dtype)
        totals = dask.array.reduction(
            totals, add, add, 0, keepdims=True, dtype=job.dtype, split_every=_FAN_IN, name="total", meta=meta
        )[0]
    return totals


def _with_one_exponent(totals: Any) -> tuple[Any, Any]:
    """From elements that each have a binary exponent of their own, to a mantissa whose largest lies from 1 to 10."""
    import dask.array

    if not totals.size:
        return totals["mantissa"], dask.array.zeros(())
    greatest = totals.map_blocks(_own_exponents, meta=np.empty((0,) * totals.ndim)).max()
    exponent = dask.array.where(greatest > -np.inf, greatest, 0.0)
    return dask.array.map_blocks(_in_decimal, totals, exponent, meta=totals["mantissa"]._meta), exponent


def _fetched(client: Any, arrays: Sequence[Any]) -> list[Any]:
    """Block by block, since no worker need have room for a whole array."""
    from dask.array.core import slices_from_chunks

    grids = [array.to_delayed(optimize_graph=False) for array in arrays]
    with warnings.catch_warnings():
        # Scattered data would be lost with its worker. In the graph, the scheduler can send it again.
        warnings.filterwarnings("ignore", "Sending large graph")
        futures = iter(client.compute([block for grid in grids for block in grid.ravel()], optimize_graph=False))
    results = [np.empty(array.shape, array.dtype) for array in arrays]
    for array, result in zip(arrays, results):
        for index in slices_from_chunks(array.chunks):
            result[index] = next(futures).result()
    return list(map(NUMPY.finish, results))


def _ranks(workers: Mapping[str, int]) -> dict[str, int]:
    """Each worker's place among those of its host."""
    hosts: dict[str, list[str]] = defaultdict(list)
    for address in sorted(workers):
        hosts[address.rpartition(":")[0]].append(address)
    return {address: rank for addresses in hosts.values() for rank, address in enumerate(addresses)}


def _in_slices(array: Any, term: Sequence[int], sizes: Sizes) -> Any:
    """With one block for each slice of the array, however many slices of the contraction read it."""
    import dask.array

    chunks = tuple(max(1, min(sizes[mode], extent)) for mode, extent in zip(term, array.shape))
    if isinstance(array, np.ndarray):
        array = dask.array.from_array(array, chunks, name=False)
    return array.rechunk(chunks)


class _Job:
    def __init__(self, request: Request, device: str, ranks: dict[str, int], options: dict[str, Any]) -> None:
        self._terms, self._output, self._dtype = request.terms, request.output, request.dtype
        self._device, self._ranks, self._options = device, ranks, options
        # Partial results of 16-bit floats stay in float32.
        self.dtype = dtypes.to_numpy(dtypes.arithmetic(request.dtype))
        if request.exponent:
            self.dtype = np.dtype([("mantissa", self.dtype), ("exponent", "float64")])

    def _own_device(self) -> str:
        from distributed import get_worker

        if self._device not in ("auto", "cuda") or dtypes.part_size(self._dtype) > 8 or not device_count():
            return self._device
        address = ""
        with suppress(ValueError):  # A Dask array may be computed without a cluster.
            address = get_worker().address
        index = self._ranks.get(address, zlib.crc32(address.encode())) % device_count()
        return f"cuda:{index}" if self._device == "cuda" or can_take_host_arrays(index) else "cpu"

    def run(self, new_axes: int, *parts: Any) -> np.ndarray:
        operands = [NUMPY.read(_unwrapped(part))[0] for part in parts]
        options = {"dtype": self._dtype, "casting": "unsafe", "device": self._own_device(), **self._options}
        if self.dtype.names:
            binary = checked(Options(**options), len(operands))._replace(strip_exponent=Goal.HIGH)
            mantissa, exponent = dispatcher_for((self._terms, self._output), binary).call(operands)
            out = _by_element(mantissa, exponent, self.dtype)
        else:
            extents = notation.extents_of(self._terms, [operand.shape for operand in operands])
            out = np.empty([extents[mode] for mode in self._output], self.dtype)
            contraction.contract(*itertools.chain(*zip(operands, self._terms)), self._output, out=out, **options)
        return out.reshape((1,) * new_axes + out.shape)


def _unwrapped(part: Any) -> Any:
    """Dask puts a block in a list for each summed mode that is not cut."""
    return _unwrapped(part[0]) if isinstance(part, list) else part


def _sizes(mantissa: np.ndarray) -> np.ndarray:
    """Give the magnitude of each element's larger finite part."""
    return np.maximum(*(np.nan_to_num(abs(part), posinf=0) for part in (mantissa.real, mantissa.imag)))


def _shifted(mantissa: np.ndarray, shifts: np.ndarray, factor: float = 1.0) -> np.ndarray:
    """Times factor * 2**shifts. A complex product would spread an infinity to the other part."""
    whole = np.nan_to_num(shifts).clip(-_LARGEST_SHIFT, _LARGEST_SHIFT).astype("int32")
    result = np.array(np.ldexp(mantissa.real * factor, whole), mantissa.dtype)
    if mantissa.dtype.kind == "c":
        result.imag = np.ldexp(mantissa.imag * factor, whole)
    return result


@np.errstate(all="ignore")
def _by_element(mantissa: np.ndarray, exponent: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Each element near 1, with an exponent of its own. That of a zero is -inf, so it never outweighs another."""
    fractions, levels = np.frexp(_sizes(mantissa))
    stripped = np.empty(mantissa.shape, dtype)
    stripped["mantissa"] = _shifted(mantissa, -levels)
    stripped["exponent"] = np.where(fractions > 0, exponent + levels, -np.inf)
    return stripped


@np.errstate(all="ignore")
def _own_exponents(stripped: np.ndarray) -> np.ndarray:
    """Give each element's exponent in base 10, were its mantissa from 1 to 10."""
    binary, own = stripped["exponent"], np.log10(_sizes(stripped["mantissa"]), dtype="float64")
    return np.floor(binary * LOG10_2_HIGH + (binary * LOG10_2_LOW + own) + 1e-14)


@np.errstate(all="ignore")
def _in_decimal(stripped: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """The mantissas that go with this base-10 exponent."""
    decimal = int(exponent.item())
    binary = round(decimal / (LOG10_2_HIGH + LOG10_2_LOW))
    return _shifted(stripped["mantissa"], stripped["exponent"] - binary, ratio_of_powers(binary, decimal))


@np.errstate(all="ignore")
def _total(operator: str, partials: np.ndarray, axis: Any, keepdims: bool) -> np.ndarray:
    """Along the first axis, which is kept."""
    if len(partials) == 1:
        total = partials
    elif not partials.dtype.names:
        total = UFUNCS[operator].reduce(partials, 0, partials.dtype, keepdims=True)
    else:
        greatest = partials["exponent"].max(0, keepdims=True)
        levelled = _shifted(partials["mantissa"], partials["exponent"] - greatest)
        total = _by_element(levelled.sum(0, keepdims=True), greatest, partials.dtype)
    return total
