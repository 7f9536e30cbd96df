"""The CPU's cost model: nanoseconds on one thread for each term, and the time that several threads then take."""

Terms = dict[str, float]

# benchmarks/fit_cpu.py fits these. They are from an AMD EPYC (Zen 3) with AVX2.
WEIGHTS: Terms = {
    "BLAS calls": 26.1,
    "BLAS chunked lines": 0.61,
    "BLAS packed lines": 3.1,
    "BLAS rows": 0.239,
    "BLAS rows with gaps": 0.379,
    "BLAS terms": 0.155,
    "BLAS vector lines": 1.58,
    "BLAS written lines": 7.07,
    "boxes": 6.22,
    "cached lines": 0.294,
    "calls": 2250.0,
    "converted vectors": 1.0,
    "dot results": 1.29,
    "dot terms": 0.778,
    "lane results": 3.02,
    "lane terms": 0.826,
    "lines fetched again": 0.205,
    "loads in place": 0.0154,
    "moved runs": 1.16,
    "moved vectors": 1.39,
    "panel columns": 1.41,
    "panel terms": 0.0965,
    "panel vectors": 1.58,
    "read lines": 0.856,
    "read runs": 3.25,
    "scattered stores": 1.33,
    "shuffles": 0.0748,
    "table entries": 1.66,
    "tile results": 0.834,
    "tile terms": 0.209,
    "tile turns": 0.844,
    "tiles": 6.41,
    "transposed rows": 1.3,
    "transposed squares": 1.0,
    "woven vectors": 1.27,
    "written lines": 0.0579,
    "written runs": 1.74,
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
