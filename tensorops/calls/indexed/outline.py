"""Compiling a tree of steps before any call, and describing it as a program."""

from ...arrays import HOST, ArrayInfo
from ...builder.placement import home_of, leading_adapter
from ...core.layout import Layout
from ...planner.indexed.description import task_of
from ...planner.indexed.nodes import Setting, recounted
from ...program.steps import Buffer, Choices, Program, Task
from ...runtime.linking import Executable
from .steps import Call, Step


def _compile(step: Step, call: Call, result: Buffer, tasks: list[Task]) -> tuple[ArrayInfo, int]:
    """Add the tasks of a step and of those before it. Give its result, and the most memory that they hold besides."""
    arrays, buffers, held, peak = [], [], 0, 0
    for source in step.inputs:
        buffers.append(Buffer() if isinstance(source, Step) else Buffer(source))
        if not isinstance(source, Step):
            arrays.append(call.operands[source])
            continue
        array, own = _compile(source, call, buffers[-1], tasks)
        held += array.layout.nbytes
        arrays.append(array)
        peak = max(peak, held + own)
    executable = step.compiled_for(arrays, call)
    offers = [task.candidate for task in executable.describe()]
    engine = max(offers, key=lambda offer: offer.seconds).engine if offers else "cpu"
    method = ", ".join(dict.fromkeys(offer.name for offer in offers))
    types = [array.layout.dtype for array in arrays]
    node = recounted(step.node, Setting(call.extents, types, step.node.dtype, "full", step.context.device != HOST))
    tasks.append(task_of(node, step.context.names, engine, method, [*buffers, result]))
    home = home_of(arrays)
    made = ArrayInfo(leading_adapter(arrays, home), executable.program.results[0], home)
    return made, max(peak, held + executable.workspace_bytes)


def compiled_outline(last: Step, call: Call, dtype: str) -> Executable:
    """The call's operands are ArrayInfos. The outline has the tasks, the result and the memory, and runs nothing."""
    tasks: list[Task] = []
    result, workspace_bytes = _compile(last, call, Buffer(len(call.operands), is_result=True), tasks)
    results = (Layout.dense(result.layout.shape, dtype),)
    program = Program(tuple(tasks), {}, (None,) * len(tasks), workspace_bytes, results, Choices(()))
    return Executable(program, (), (), workspace_bytes)
