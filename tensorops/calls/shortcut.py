"""A plan's call on arrays like the last ones, with no scalars, stream or workspace, in as little Python as can be."""

from collections.abc import Callable, Sequence
from typing import Any

from ..arrays.adapter import ArrayAdapter, Maker, Recogniser
from ..cuda.device import Device
from ..runtime.linking import Executable

# Takes the operands and out. Gives the result, or None if the call must go the long way.
Shortcut = Callable[[tuple[Any, ...], Any], Any]
_MOST_REMEMBERED = 16


def make_shortcut(
    executable: Executable,
    gpu: Device,
    adapter: ArrayAdapter,
    recognise: Recogniser,
    make_result: Maker | None,
    make_scratch: Maker | None,
    hazards: Sequence[tuple[int, int, int]],
) -> Shortcut:
    """Loops come back to the same addresses, so a launch that is seen twice is kept ready to go."""
    run, prepare, is_current, device = executable.run, executable.prepare, gpu.is_current, gpu.index
    current_stream, note_written = adapter.current_stream, adapter.note_written
    launches: dict[tuple[int, ...], Callable[[int], None] | None] = {}

    def call(operands: tuple[Any, ...], out: Any) -> Any:
        pointers = recognise(operands if out is None else (*operands, out))
        if not pointers or (out is None) == (make_result is None) or not is_current():
            return None
        stream = current_stream(device)
        _scratch, workspace = make_scratch(stream) if make_scratch else (None, 0)
        result = out
        if make_result:
            result, destination = make_result(stream)
            pointers.append(destination)
        key = (*pointers, workspace)
        if launch := launches.get(key):
            launch(stream)
        else:
            for position, low, high in hazards:
                if low < pointers[-1] - pointers[position] < high:
                    return None
            run(pointers, workspace, stream, 1, 0)
            if prepare:
                if len(launches) > _MOST_REMEMBERED:
                    launches.clear()
                launches[key] = prepare(pointers, workspace) if key in launches else None
        if out is not None:
            note_written(out, out, stream)
        return result

    return call
