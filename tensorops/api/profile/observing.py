"""Watching one call, for our profiles and for those of PyTorch and JAX.

A public function asks `is_wanted` once the compiled path has declined, which it does while anyone watches. `observe`
then makes the same call again, and this time it takes the road that it would take unwatched.
"""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import opt_einsum

from ...arrays import HOST, outline
from ...arrays.torch_private import internals
from ...calls import notes
from ...core import notation
from ...core.errors import TensorOpsError
from ...core.target import CPU
from ...cuda import streams
from ...cuda.device import Device, get_device
from ...cuda.events import Event, seconds_between
from ...runtime.linking import Executable
from ..blocks import first_array, has_blocks
from . import Row
from .floors import floor_seconds

# Packages that only pass a contraction on. The user's line is the first one outside them.
_GO_BETWEENS = {
    "tensorops",
    "torch",
    "jax",
    "numpy",
    "cupy",
    "opt_einsum",
    "einops",
    "autoray",
    "cotengra",
    "contextlib",
}
_engines: WeakKeyDictionary[Executable, frozenset[str]] = WeakKeyDictionary()
# The notes of the calls that wait for a result of JAX's. XLA runs our callbacks for them on threads of its own.
_awaiting_xla: list[notes.Note] = []


class Place(NamedTuple):
    device: Device
    stream: int


def _annotations() -> list[Callable[[str], Any]]:
    """For each framework whose profiler is on, what names a range in it."""
    torch, jax, found = sys.modules.get("torch"), sys.modules.get("jax"), []
    if torch and internals().is_profiling():
        found.append(torch.profiler.record_function)
    if jax and hasattr(jax, "profiler") and jax.profiler.TraceAnnotation.is_enabled():
        found.append(jax.profiler.TraceAnnotation)
    return found


def is_wanted() -> bool:
    """Whether a call that begins now must go through `observe`. One that PyTorch only compiles does not run."""
    if not (notes.profiles or _annotations()) or notes.is_observing():
        return False
    return "torch" not in sys.modules or not (sys.modules["torch"].compiler.is_compiling() or internals().compilation())


def _users_line() -> str:
    frame: Any = sys._getframe(1)
    while frame:
        package, file = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_filename
        if package not in _GO_BETWEENS and not file.startswith("<eval_with_key>"):  # torch.fx names its code so.
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "a thread of the framework's"


def _shown(subscripts: notation.Subscripts) -> str:
    """Numbered modes become letters."""
    if isinstance(subscripts, str):
        return subscripts
    terms, output = subscripts
    numbers = dict.fromkeys(mode for term in terms for mode in term if isinstance(mode, int))
    letters: dict[Any, str] = {mode: opt_einsum.get_symbol(n) for n, mode in enumerate(numbers)}
    *inputs, kept = (notation.show([letters.get(mode, mode) for mode in term]) for term in (*terms, output or ()))
    return ",".join(inputs) + ("" if output is None else f"->{kept}")


def _is_of_jax(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def _gpu_stream(operands: Sequence[Any], stream: Any) -> Place | None:
    """Where the work on these operands is queued. None if a call has ended when its result is ready for the host."""
    for operand in operands:
        if getattr(operand, "is_cuda", hasattr(type(operand), "__cuda_array_interface__")) is True:
            with suppress(TensorOpsError):
                adapter, _, device, _ = outline(operand)[1]
                if device != HOST:
                    handle = adapter.current_stream(device) if stream is None else streams.handle_of(stream)
                    return Place(get_device(device), handle)
    return None


def _event(place: Place | None) -> Event | None:
    """A graph that is being captured runs nothing yet, so there is nothing to time."""
    if place is None:
        return None
    device, stream = place
    with device.current():
        return None if streams.is_capturing(stream) else Event(stream, device)


def _seconds_on(device: Device, start: Event, end: Event) -> float:
    with device.current(), streams.beside_captures():
        return seconds_between(start, end)


def _engines_of(executable: Executable) -> frozenset[str]:
    if executable not in _engines:
        _engines[executable] = frozenset(task.candidate.engine for task in executable.describe())
    return _engines[executable]


def _ready(note: notes.Note, call: Callable[[], Any]) -> Any:
    _awaiting_xla.append(note)
    try:
        return sys.modules["jax"].block_until_ready(call())
    finally:
        _awaiting_xla.remove(note)


class _Timed(NamedTuple):
    result: Any
    seconds: float  # on the host
    seconds_on_gpu: Callable[[], float] | None


def _timed(note: notes.Note, name: str, place: Place | None, call: Callable[[], Any]) -> _Timed:
    with ExitStack() as stack:
        for annotation in _annotations():
            stack.enter_context(annotation(f"tensorops {name:.200}"))
        stack.callback(setattr, notes.observed, "note", None)
        notes.observed.note = note
        first, start = _event(place), time.perf_counter()
        result = call()
        seconds, last = time.perf_counter() - start, _event(place)
    return _Timed(
        result, seconds, cache(partial(_seconds_on, place.device, first, last)) if place and first and last else None
    )


def _report(note: notes.Note, name: str, timed: _Timed, otherwise: str, floor: float = 0.0) -> None:
    """`otherwise` says what ran a call that left no note, such as a batch."""
    engines = sorted(frozenset().union(*map(_engines_of, note.executables)))
    reason = "" if engines else note.reason
    ran_on = note.framework if reason else "+".join(engines) or otherwise
    for report in list(notes.profiles):
        report._add(Row(name, note.where, 1, timed.seconds, ran_on, reason, floor), timed.seconds_on_gpu)


def observe(
    subscripts: notation.Subscripts,
    operands: Sequence[Any],
    call: Callable[[], Any],
    stream: Any = None,
    flops: int | None = None,
    where: str = "",
    has_floor: bool = True,
) -> Any:
    """Give what `call` gives, and tell every profiler of it. `flops` is for subscripts that do not tell them."""
    name = _shown(subscripts)
    if not notes.profiles:
        return _timed(notes.Note(), name, None, call).result
    note = notes.Note(where or _users_line())
    if is_sparse := has_blocks(operands):
        operands = list(map(first_array, operands))
    if any(map(_is_of_jax, operands)):
        timed = _timed(note, name, None, partial(_ready, note, call))
        _report(note, name, timed, "cpu")
        return timed.result
    place = _gpu_stream(operands, stream)
    timed, target = _timed(note, name, place, call), place.device.target if place else CPU
    if is_sparse:  # The shapes do not tell the work.
        problems = [task.problem for executable in note.executables for task in executable.describe()]
        floor = sum(target.floor_seconds(own.bytes_moved, own.flops, own.dtype) for own in problems)
    else:
        floor = floor_seconds(subscripts, operands, timed.result, flops, target) if has_floor else 0.0
    _report(note, name, timed, "gpu" if place else "cpu", floor)
    return timed.result


def observe_callback(name: str, executable: Executable, device: int, stream: int, call: Callable[[], Any]) -> None:
    """For a step inside an XLA program. It is part of a call that waits for it, or else has a row of its own."""
    waiting = _awaiting_xla[-1:]
    note = waiting[0] if waiting else notes.Note("inside an XLA program")
    note.executables.append(executable)
    is_timed = notes.profiles and not waiting
    timed = _timed(note, name, Place(get_device(device), stream) if is_timed and device != HOST else None, call)
    if is_timed:
        _report(note, name, timed, "gpu")


def observe_einsum(function: Callable[..., Any], arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    """For a function that takes either of einsum's forms."""
    subscripts: notation.Subscripts = ""
    operands: Sequence[Any] = ()
    with suppress(TensorOpsError, IndexError):  # The call itself says what is wrong.
        subscripts, operands = notation.split_arguments(arguments[0], arguments[1:])
    return observe(subscripts, operands, partial(function, *arguments, **options), options.get("stream"))


def observe_batch(subscripts: notation.Subscripts, members: Any, call: Callable[[], Any]) -> Any:
    """A batch is one call. Its first member tells the device, unless a generator has yet to yield it."""
    first = members[0] if isinstance(members, list | tuple) and members else ()
    return observe(subscripts, first if isinstance(first, list | tuple) else [first], call, has_floor=False)
