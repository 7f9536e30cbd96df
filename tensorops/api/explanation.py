"""A plan in words: for Plan.explain, and for notebooks."""

from html import escape

from ..core.notation import shortened
from ..core.units import format_bytes, format_seconds
from ..runtime.linking import Executable

_MOST_ROWS = 20


def _summary(executable: Executable) -> list[str]:
    program = executable.program
    results = ", ".join(f"{result.shape} {result.dtype}" for result in program.results)
    return [
        f"result {results}, workspace {format_bytes(executable.workspace_bytes)}, "
        f"estimated {format_seconds(program.seconds)}",
        *filter(None, [executable.note]),
    ]


def as_html(title: str, executable: Executable) -> str:
    """A table of the steps for a notebook. A long plan shows only its costliest steps."""
    tasks = dict(enumerate(executable.program.tasks, 1))
    shown = sorted(sorted(tasks, key=lambda n: -tasks[n].candidate.seconds * tasks[n].runs)[:_MOST_ROWS])
    rows = [("step", "subscripts", "engine", "method", "time", "flops", "moved")] + [
        (
            *(str(n), shortened(task.subscripts, 60), task.candidate.engine, shortened(task.candidate.name, 40)),
            format_seconds(task.candidate.seconds * task.runs),
            *(f"{task.problem.flops * task.runs:.3g}", format_bytes(task.problem.bytes_moved * task.runs)),
        )
        for n, task in zip(shown, map(tasks.__getitem__, shown))
    ]
    table = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th", *["td"] * len(shown)], rows)
    )
    notes = _summary(executable) + [f"the {len(shown)} costliest of {len(tasks)} steps"] * (len(shown) < len(tasks))
    return f"<p><b>{escape(title)}</b><br>{'<br>'.join(map(escape, notes))}</p><table>{table}</table>"


def explain(title: str, executable: Executable) -> str:
    program = executable.program
    lines = [title, *_summary(executable)]
    for number, task in enumerate(program.tasks, 1):
        problem, candidate = task.problem, task.candidate
        lines += [
            f"{number:3}. {task.subscripts}" + f", {task.runs} times" * (task.runs > 1),
            *[f"     from {shortened(', '.join(task.where), 200)}"] * bool(task.where),
            f"     {candidate.engine} ({candidate.name}): {format_seconds(candidate.seconds)}, "
            f"{problem.flops:.3g} flops, {format_bytes(problem.bytes_moved)} moved",
        ]
        for engine, answer in task.passed_over:
            verdict = f"declined: {answer}" if isinstance(answer, str) else f"offered {format_seconds(answer)}"
            lines.append(f"     {engine} {verdict}")
    return "\n".join(lines)
