"""A plan's tree of steps, drawn with matplotlib."""

from collections.abc import Sequence
from typing import Any

from ..core.errors import OptionError
from ..core.notation import shortened
from ..core.units import format_seconds
from ..engines import ENGINES
from ..program.steps import Buffer, Program

_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
_MOST_LABELS, _MOST_NUMBERED_OPERANDS = 8, 40


def _colour(engine: str) -> str:
    return _COLOURS[list(ENGINES).index(engine) % len(_COLOURS)]


def new_axes(width: float, height: float) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise OptionError("plotting needs matplotlib; install tensorops with its plot extra") from None
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def draw(program: Program, operands: Sequence[str], title: str, ax: Any, is_tree: bool = True) -> Any:
    """Draw the operands on the left and the result on the right. A step's area shows its share of the time."""
    # Stop at the first task that writes the result, so that a sliced program shows only one slice.
    last = next((n for n, task in enumerate(program.tasks) if task.output.position == len(operands)), -1)
    tasks = program.tasks[: last + 1] if is_tree else program.tasks
    ax = ax or new_axes(9, min(10, 2.5 + 0.3 * len(operands)))
    rows: dict[int, int] = {}
    maker = {buffer: task for task in tasks for buffer in task.outputs}
    waiting, seen = [task.output for task in (tasks[-1:] if is_tree else tasks)], set()
    while waiting:  # Operands get their rows in depth-first order, so that no branches cross.
        if (buffer := waiting.pop()) in maker and buffer not in seen:
            seen.add(buffer)
            waiting += maker[buffer].inputs[::-1]
        elif buffer.position is not None and buffer.is_operand:
            rows.setdefault(buffer.position, len(rows))

    places: dict[Buffer, tuple[float, float]] = {}
    seconds = [task.candidate.seconds * task.runs for task in tasks]
    for n, task in enumerate(tasks):
        sources = [places.get(buffer) or (0, rows.get(buffer.position or 0, 0)) for buffer in task.inputs] or [(0, 0)]
        x, y = 1 + max(x for x, _ in sources), sum(y for _, y in sources) / len(sources)
        places.update(dict.fromkeys(task.outputs, (x, y)))
        for u, v in sources:
            ax.plot((u, x, x), (v, v, y), color="0.75", linewidth=1, zorder=1)
        engine = task.candidate.engine
        ax.scatter(x, y, 20 + 700 * seconds[n] / sum(seconds), _colour(engine), zorder=2)
    width, labelled = max((x for x, _ in places.values()), default=1), list[tuple[float, float]]()
    for n in sorted(range(len(tasks)), key=lambda n: -seconds[n]):
        task = tasks[n]
        x, y = places[task.output]
        is_clear = all(abs(x - u) > 0.16 * width or abs(y - v) > 0.06 * len(rows) for u, v in labelled)
        if is_clear and len(labelled) < _MOST_LABELS:
            labelled.append((x, y))
            label = f"{task.candidate.engine}, {format_seconds(seconds[n])}"
            label = f"{shortened(task.subscripts, 28)}\n{label}" if len(tasks) <= _MOST_LABELS else label
            ax.annotate(label, (x, y), (0, 14), textcoords="offset points", ha="center", fontsize=8, parse_math=False)
    for position, row in rows.items() if len(rows) <= _MOST_NUMBERED_OPERANDS else ():
        ax.annotate(f"{operands[position]} ", (0, row), ha="right", va="center", fontsize=8)
    for engine in dict.fromkeys(task.candidate.engine for task in tasks):
        ax.scatter([], [], 40, _colour(engine), label=engine)
    if tasks:
        ax.legend(frameon=False, loc="lower right")
    ax.margins(0.15)
    ax.invert_yaxis()
    ax.set_title(title, fontsize=10, parse_math=False)
    ax.set_axis_off()
    return ax
