"""The CPU's cost model: nanoseconds on one thread for each term, and the time that several threads then take."""

Terms = dict[str, float]

# benchmarks/fit_cpu.py fits these. They are from an AMD EPYC (Zen 4) with AVX-512.
WEIGHTS: Terms = {
    "BLAS calls": 23.5,
    "BLAS chunked lines": 0.67,
    "BLAS packed lines": 3.71,
    "BLAS rows": 0.224,
    "BLAS rows with gaps": 0.43,
    "BLAS terms": 0.173,
    "BLAS vector lines": 1.97,
    "BLAS written lines": 8.85,
    "boxes": 7.17,
    "cached lines": 0.376,
    "calls": 2100.0,
    "converted vectors": 1.0,
    "dot results": 1.29,
    "dot terms": 0.838,
    "lane results": 2.93,
    "lane terms": 0.963,
    "lines fetched again": 0.495,
    "loads in place": 0.0355,
    "moved runs": 1.15,
    "moved vectors": 1.48,
    "panel columns": 1.54,
    "panel terms": 0.0968,
    "panel vectors": 2.26,
    "read lines": 1.21,
    "read runs": 4.06,
    "scattered stores": 1.49,
    "shuffles": 0.117,
    "table entries": 1.28,
    "tile results": 0.78,
    "tile terms": 0.233,
    "tile turns": 1.05,
    "tiles": 10.7,
    "transposed rows": 2.05,
    "woven vectors": 1.42,
    "written lines": 0.11,
    "written runs": 2.75,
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
