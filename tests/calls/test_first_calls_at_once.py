"""Threads that make a process's first calls together."""

import pytest
from support.processes import printed

from tensorops import native

SUMS = """
import threading, types, numpy as np, tensorops as to
from tensorops.engines.cpu.compiled import launch
meeting, made = threading.Barrier(4, timeout=60), []
def full(*arguments):
    made.append(meeting.wait())
    return np.full(*arguments)
launch.np = types.SimpleNamespace(**vars(np) | {"full": full})
x, plans = np.ones((3, 4, 5, 6)), {}
def work(axis):
    plans[axis] = to.plan(x, [0, 1, 2, 3], [axis], device="cpu")
threads = [threading.Thread(target=work, args=[axis]) for axis in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
in_freed_memory = [np.full(64, 7.0) for _ in range(100)]
print(len(made), *(plans[axis](x).sum() for axis in range(4)))
"""


@pytest.mark.skipif(native.cpu_loops is None, reason="needs the extension")
def test_sums_are_right_where_threads_make_the_vector_of_ones_together():
    assert printed(SUMS) == ["4", *["360.0"] * 4]
