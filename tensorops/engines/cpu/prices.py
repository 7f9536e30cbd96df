"""The CPU's cost model: nanoseconds on one thread for each term, and the time that several threads then take."""

Terms = dict[str, float]

# benchmarks/fit_cpu.py fits these. They are from an AMD EPYC (Zen 4), with AVX2 and AVX-512.
WEIGHTS: Terms = {
    "BLAS calls": 46.4,
    "BLAS chunked lines": 0.127,
    "BLAS packed lines": 0.827,
    "BLAS rows": 0.0772,
    "BLAS rows with gaps": 0.45,
    "BLAS terms": 0.152,
    "BLAS vector lines": 1.58,
    "BLAS written lines": 2.09,
    "boxes": 11.3,
    "cached lines": 0.628,
    "calls": 399.0,
    "converted vectors": 1.0,
    "dot results": 1.19,
    "dot terms": 0.672,
    "lane results": 2.21,
    "lane terms": 0.656,
    "lines fetched again": 1.01,
    "loads in place": 0.00615,
    "moved runs": 0.733,
    "moved vectors": 1.47,
    "panel columns": 0.403,
    "panel terms": 0.12,
    "panel vectors": 0.532,
    "read lines": 0.607,
    "read runs": 2.68,
    "scattered stores": 0.814,
    "short loads": 0.29,
    "shuffles": 0.228,
    "table entries": 1.87,
    "tile results": 0.792,
    "tile terms": 0.119,
    "tile turns": 0.64,
    "tiles": 6.86,
    "transposed rows": 1.0,
    "transposed squares": 0.168,
    "woven vectors": 0.851,
    "written lines": 0.495,
    "written runs": 1.74,
}
# Every machine is priced as if it had this many cores. So no choice, and no bit, depends on the number of threads.
PRICED_THREADS = 4
# Less work than this does not repay waking a thread.
_NANOSECONDS_PER_THREAD = 60_000
# The allocator keeps smaller blocks for the next call. Larger ones come from the system, which must clear them.
_KEPT_BYTES, _NANOSECONDS_PER_FRESH_BYTE = 2**24, 0.1


def halves(vector_bytes: int) -> int:
    """Many processors multiply a vector of 64 bytes in two halves, or else slow down for it."""
    return 2 if vector_bytes == 64 else 1


def page_seconds(nbytes: int) -> float:
    """For the first writes to a new result or intermediate."""
    return 1e-9 * _NANOSECONDS_PER_FRESH_BYTE * max(0, nbytes - _KEPT_BYTES) / PRICED_THREADS


def nanoseconds_of(terms: Terms) -> float:
    return sum([WEIGHTS[name] * count for name, count in terms.items()])


def useful_threads(nanoseconds: float) -> int:
    return max(1, int(nanoseconds / _NANOSECONDS_PER_THREAD))


def seconds_of(nanoseconds: float) -> float:
    """For work that the threads share."""
    threads = min(PRICED_THREADS, max(1.0, nanoseconds / _NANOSECONDS_PER_THREAD) ** 0.7)
    return 1e-9 * nanoseconds / threads


def seconds_on_cores(priced_seconds: float, cores: int) -> float:
    """What shared work takes on a real machine. This is only to weigh the CPU against a GPU, and chooses no loop."""
    work_seconds = priced_seconds * PRICED_THREADS
    useful = useful_threads(1e9 * work_seconds)
    return work_seconds / min(cores, useful) if useful > PRICED_THREADS else priced_seconds
