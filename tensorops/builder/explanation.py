"""The text of Plan.explain."""

from ..program.binding import Executable
from ..units import format_bytes, format_seconds


def explain(title: str, executable: Executable) -> str:
    program = executable.program
    lines = [
        title,
        f"result {program.result.shape} {program.result.dtype}, workspace {format_bytes(executable.workspace_bytes)}, "
        f"estimated {format_seconds(program.seconds)}",
    ]
    lines += [executable.note] * bool(executable.note)
    for number, task in enumerate(program.tasks, 1):
        problem, candidate = task.problem, task.candidate
        lines += [
            f"{number:3}. {task.subscripts}" + f", {task.runs} times" * (task.runs > 1),
            f"     {candidate.engine} ({candidate.name}): {format_seconds(candidate.seconds)}, "
            f"{problem.flops:.3g} flops, {format_bytes(problem.bytes_moved)} moved",
        ]
        for engine, answer in task.passed_over:
            verdict = f"declined: {answer}" if isinstance(answer, str) else f"offered {format_seconds(answer)}"
            lines.append(f"     {engine} {verdict}")
    return "\n".join(lines)
