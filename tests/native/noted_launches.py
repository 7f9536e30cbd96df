"""Runs launch entries on functions that note their arguments. It shows the C to be sound, not a GPU to be right."""

import ctypes
import struct
from ctypes import CFUNCTYPE, POINTER, c_int, c_longlong, c_size_t, c_void_p
from types import SimpleNamespace

from tensorops.calls.scripts import GEMM, IN_PYTHON, KERNEL, Script, type_code
from tensorops.core.formulas import Worksheet, pack, reciprocal
from tensorops.native import call_path

CONTEXT, notes, state = 77, [], {"status": 0, "capturing": 0, "context": 77}


class Array:
    """With the attributes of a CuPy array."""

    dtype = SimpleNamespace(num=11, itemsize=4)

    def __init__(self, address, shape=(20, 3)):
        self.shape, self.strides = shape, (4 * shape[1], 4)
        self.data = SimpleNamespace(ptr=address, device_id=0)


def answer(name):
    return lambda *arguments: arguments[-1].__setitem__(0, state[name]) or 0


def launch(configuration, function, parameters, extra):
    grid, block = struct.unpack("7I4xQ8xI", ctypes.string_at(configuration, 52)), ctypes.string_at(parameters[0], 68)
    notes.append((function, grid, struct.unpack("16x2f24x2QI", block)))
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
    """The code `f` is a pointer to a float, whose value is noted."""
    types = {"p": c_void_p, "i": c_int, "q": c_longlong, "z": c_size_t, "f": POINTER(ctypes.c_float)}
    read = lambda *given: noting(*(value[0] if code == "f" else value for code, value in zip(codes, given)))  # noqa: E731
    return CFUNCTYPE(c_int, *map(types.get, codes))(read)


driver = (
    CFUNCTYPE(c_int, POINTER(c_void_p))(answer("context")),
    CFUNCTYPE(c_int, c_void_p, POINTER(c_int))(answer("capturing")),
    CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_void_p), c_void_p)(launch),
)
cublas = tuple(map(made_of, ("pp", "ppz", "piiiiifpiipiifpiiii", "piiiiifpiiqpiiqfpiiqiii")))
call_path.know_driver(tuple(ctypes.cast(f, c_void_p).value for f in driver), fail)
call_path.know_cublas(tuple(ctypes.cast(f, c_void_p).value for f in cublas), fail)
call_path.know_cupy(Array)


def fresh(shape, strides, address):
    return SimpleNamespace(sizes=(shape, strides), data=SimpleNamespace(ptr=address))


FLOAT, OWN_SCALARS = type_code("float32"), struct.pack("2f", 30, 34)


def making(address, function=fresh):
    return function, address, MemoryError, None


def script_of(rows=20, number=7, results=1):
    """The kernel takes the call's scalars, and the products have their own."""
    script, axes = Script(1 + max(results, 1)), [1, rows, 1] * results
    script.add([1, 64, FLOAT, len(axes), *axes])
    script.add_record(KERNEL, None, ((0, 8), (-1, 16)), [5, -(-rows // 3), 256, 1024, 1, 4], pack("I", [number]), FLOAT)
    for count in (1, 2):
        details = [0, 1, rows, 3, 4, 5, 6, 7, 8, 9, count, 68, 1, 2, 3, 4, 99]
        script.add_record(GEMM, lambda: 9, ((0, 0), (-1, 0), (1, 4), (-1, 256)), details, b"", OWN_SCALARS)
    script.add_record(IN_PYTHON, noting, (), ())
    return script


ONE_RESULT = (making(2000),)


def entry_of(script, allocators=ONE_RESULT, sheet=None, repeats=10**6):
    functions = lambda device: 4, making(3000), allocators, noting, tuple(script.functions)
    formulas = (*(sheet.as_words() if sheet else (b"", b"")), pack(f"{len(script.patches)}q", script.patches))
    return call_path.launch_entry(0, CONTEXT, *functions, bytes(script.text), *formulas, repeats, None)


def run(entry, out=None, shape=(20, 3), is_exact=True, scalars=(1, 0)):
    notes.clear()
    table = {call_path.key("key", (Array(1024),), out and Array(2048), *scalars, False, is_exact): (entry,)}
    return call_path.run("key", (Array(1024, shape),), out, *scalars, False, table)


entry = entry_of(script_of())
assert run(entry).sizes == ((20,), (1,)) and entry.calls == 1
assert notes == [
    (5, (7, 1, 1, 256, 1, 1, 1024, 4, 1), (1, 0, 1032, 3016, 7)),
    *[(9, 4), (9, 3256, 99), (9, 0, 1, 20, 3, 4, 30, 1024, 5, 7, 3000, 5, 8, 34, 2004, 6, 9, 68, -1)],
    *[(9, 4), (9, 3256, 99), (9, 0, 1, 20, 3, 4, 30, 1024, 5, 7, 1, 3000, 5, 8, 2, 34, 2004, 6, 9, 3, 2, 68, -1)],
    ([1024, 2000, 3000], 4, 1, 0),
], notes
assert run(entry, shape=(21, 3)) is None
assert len(run(entry_of(script_of(results=2), (making(2000), making(2512))))) == 2
assert notes[-1] == ([1024, 2000, 2512, 3000], 4, 1, 0)

for name, value in (("capturing", 1), ("context", 78)):
    state[name], before = value, state[name]
    assert run(entry) is None and not notes
    state[name] = before
state["status"] = 700
assert refused(run, entry)
state["status"], entry.limit = 0, 1
assert run(entry) is None and entry.calls == 1

into_out, far, near = entry_of(script_of(results=0), ()), Array(2048), Array(1040)
assert run(into_out, far) is far and notes[-1] == (far, far, 4)
assert run(into_out, far, scalars=(0.5, -2)) is far and notes[0][-1][:2] == (0.5, -2)
assert run(into_out, near) is None and run(into_out) is None and run(into_out, far, scalars=(1j, 0)) is None
assert run(entry_of(script_of(), (making(0, lambda *sizes: (_ for _ in ()).throw(MemoryError)),))) is None
assert refused(run, entry_of(script_of(), (making(0, lambda *sizes: fail("a signal's handler")),)))


def mixed(rows, columns):
    """It uses every operation, and has one guard that some rows fail."""
    magic, shift = reciprocal(rows)
    return (magic + (-rows) // columns * shift + (columns - rows) % 7 + (rows & -rows | 64) + min(rows, 29)) % 2**32


sheet = Worksheet([20, 3, 12, 4])
by_formulas = entry_of(script_of(sheet.inputs[0], mixed(*sheet.inputs[:2])), sheet=sheet, repeats=2)
for rows in range(16, 33):
    for columns in (2, 3):
        result, noted = run(by_formulas, shape=(rows, columns), is_exact=False), list(notes)
        assert (result is None) == (rows > 29)
        if result:
            run(entry_of(script_of(rows, mixed(rows, columns))))
            assert result.sizes == ((rows,), (1,)) and noted == notes
assert [run(by_formulas, shape=(29, 3), is_exact=False) is None for _ in range(3)] == [False, True, True]

for count in (4, 64, 65, 129, 1000):
    arrays, many = [Array(1024 * n) for n in range(1, count + 1)], Script(count + 1)
    many.add([count, 64, 0, 3, 1, 20, 1])
    many.add_record(IN_PYTHON, noting, (), ())
    table = {call_path.key("call_key", tuple(arrays), None, 1, 0, False, True): (entry_of(many),)}
    assert call_path.run("call_key", tuple(arrays[::-1]), None, 1, 0, False, table)
    assert notes[-1] == ([*range(1024 * count, 0, -1024), 2000, 3000], 4, 1, 0)
    # The last operand differs in an extent, in its alignment, or by repeating another.
    for last in Array(1024 * count, (21, 3)), Array(1024 * count + 4), arrays[0], arrays[-2]:
        assert call_path.run("call_key", (*arrays[:-1], last), None, 1, 0, False, table) is None
assert (
    call_path.key("call_key", (Array(1024, (2,) * 15),) * 1000, None, 1, 0, False, True) is None
)  # Their numbers do not fit.

# A script that is cut short, or has a word out of range, is refused before anything reads past it.
for length in range(0, len(script_of().text) - 40, 8):
    short = script_of()
    del short.text[length:]
    assert refused(entry_of, short) or run(entry_of(short))
assert refused(entry_of, script_of(results=2))
stray = script_of()
stray.patches = [len(stray.text), 4, 0]
assert refused(entry_of, stray, ONE_RESULT, sheet)
print("checked")
