"""The CPU's cost model: nanoseconds on one thread for each term, and the time that several threads then take."""

Terms = dict[str, float]

# benchmarks/fit_cpu.py fits these. They are from an AMD EPYC (Zen 4) with AVX-512.
WEIGHTS: Terms = {
    "BLAS calls": 26.7,
    "BLAS chunked lines": 0.521,
    "BLAS packed lines": 1.91,
    "BLAS rows": 0.47,
    "BLAS rows with gaps": 3,
    "BLAS vector lines": 1.85,
    "BLAS written lines": 5.94,
    "BLAS terms": 0.373,
    "boxes": 30,
    "cached lines": 0.815,
    "calls": 1500.0,
    "converted vectors": 1.0,
    "dot results": 1.6,
    "dot terms": 1.04,
    "lane results": 2.36,
    "lane terms": 0.963,
    "lines fetched again": 2.44,
    "loads in place": 0.038,
    "moved runs": 1.4,
    "moved vectors": 1.19,
    "read lines": 1.73,
    "read runs": 3.59,
    "scattered stores": 0.169,
    "shuffles": 0.318,
    "table entries": 2.21,
    "tile results": 1.12,
    "tile terms": 0.325,
    "tile turns": 0.53,
    "tiles": 8.07,
    "transposed rows": 1.62,
    "woven vectors": 2.47,
    "written lines": 1.56,
    "written runs": 3.51,
}
# Every machine is priced as if it had this many cores. So no choice, and no bit, depends on the number of threads.
PRICED_THREADS = 4
# Less work than this does not repay waking a thread.
_NANOSECONDS_PER_THREAD = 60_000
# The allocator keeps smaller blocks for the next call. Larger ones come from the system, which must clear them.
_KEPT_BYTES, _NANOSECONDS_PER_FRESH_BYTE = 2**24, 0.1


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
