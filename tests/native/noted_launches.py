"""Runs launch entries on functions that note their arguments. It shows the C to be sound, not a GPU to be right."""

import ctypes
import struct
from ctypes import CFUNCTYPE, POINTER, c_int, c_longlong, c_size_t, c_void_p
from types import SimpleNamespace

from tensorops.native import call_path

CONTEXT, notes, state = 77, [], {"status": 0, "capturing": 0, "context": 77}


class Array:
    """With the attributes of a CuPy array."""

    shape, strides, dtype = (2, 3), (12, 4), SimpleNamespace(num=11)

    def __init__(self, address):
        self.data = SimpleNamespace(ptr=address, device_id=0)


def answer(name):
    return lambda *arguments: arguments[-1].__setitem__(0, state[name]) or 0


def launch(configuration, function, parameters, extra):
    grid, block = struct.unpack("7I4xQ8xI", ctypes.string_at(configuration, 52)), ctypes.string_at(parameters[0], 67)
    notes.append((function, grid, struct.unpack("48x2Q3s", block)))
    return state["status"]


def noting(*arguments):
    notes.append(arguments)
    return 0


def fail(status):
    raise RuntimeError(status)


def refused(function, *arguments):
    try:
        function(*arguments)
    except (TypeError, ValueError, RuntimeError, IndexError, SystemError):
        return True
    return False


def made_of(codes):
    return CFUNCTYPE(c_int, *({"p": c_void_p, "i": c_int, "q": c_longlong, "z": c_size_t}[c] for c in codes))(noting)


driver = (
    CFUNCTYPE(c_int, POINTER(c_void_p))(answer("context")),
    CFUNCTYPE(c_int, c_void_p, POINTER(c_int))(answer("capturing")),
    CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_void_p), c_void_p)(launch),
)
cublas = tuple(map(made_of, ("pp", "ppz", "piiiiippiipiippiiii", "piiiiippiiqpiiqppiiqiii")))
call_path.know_driver(tuple(ctypes.cast(f, c_void_p).value for f in driver), fail)
call_path.know_cublas(tuple(ctypes.cast(f, c_void_p).value for f in cublas), fail)
call_path.know_cupy(Array)

kernel = "kernel", ((0, 8), (-1, 16)), (5, 10, 256, 1024, True, b"abc")
places = (0, 0), (-1, 0), (1, 4), (-1, 256)
gemm, strided = (
    ("gemm", places, (lambda: 9, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, n, 68, (1, 2, 3), 30, 34, 99)) for n in (1, 2)
)
records = kernel, gemm, strided, ("in Python", (), (noting,))


def entry_of(records, make_result=lambda stream: ("result", 2000), hazards=()):
    scratch = lambda stream: (None, 3000)  # noqa: E731
    return call_path.launch_entry(1, 0, CONTEXT, lambda device: 4, scratch, make_result, noting, hazards, records, None)


def run(entry, out=None):
    notes.clear()
    table = {call_path.key("front", (Array(1024),), out, False): entry}
    return call_path.run("front", (Array(1024),), out, False, table)


entry = entry_of(records)
assert run(entry) == "result" and entry.calls == 1
assert notes == [
    (5, (10, 1, 1, 256, 1, 1, 1024, 4, 1), (1032, 3016, b"abc")),
    *[(9, 4), (9, 3256, 99), (9, 0, 1, 2, 3, 4, 30, 1024, 5, 7, 3000, 5, 8, 34, 2004, 6, 9, 68, -1)],
    *[(9, 4), (9, 3256, 99), (9, 0, 1, 2, 3, 4, 30, 1024, 5, 7, 1, 3000, 5, 8, 2, 34, 2004, 6, 9, 3, 2, 68, -1)],
    ([1024, 2000, 3000], 4),
], notes

for name, value in (("capturing", 1), ("context", 78)):
    state[name], before = value, state[name]
    assert run(entry) is None and not notes
    state[name] = before
state["status"] = 700
assert refused(run, entry)
state["status"], entry.limit = 0, 1
assert run(entry) is None and entry.calls == 1

into_out, far, near = entry_of((kernel,), None, ((0, -24, 24),)), Array(2048), Array(1040)
assert run(into_out, far) is far and notes[-1] == (far, far, 4)
assert run(into_out, near) is None and run(into_out) is None
assert run(entry_of(records, lambda stream: (_ for _ in ()).throw(MemoryError))) is None
assert refused(run, entry_of(records, lambda stream: None))
for bad in (
    ("kernel", ((3, 0),), kernel[2]),
    ("kernel", (), (*kernel[2][:5], bytes(4096))),
    ("gemm", (), gemm[2]),
    (),
    1,
):
    assert refused(entry_of, (kernel, bad))
assert refused(entry_of, records, None, ((1, 0, 0),))
print("checked")
