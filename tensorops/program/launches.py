"""A compiled program as data: a list of launches, each with the places of its tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..engines.base import Compiled, Launch
from .steps import Program, Reference, Scalars

# A place is the position of one of a call's addresses, and an offset in bytes from that address.
Place = tuple[int, int]
# A call's addresses are its operands', its results', and last its workspace's.
WORKSPACE = -1


class LaunchRecord(NamedTuple):
    launch: Launch
    places: Sequence[Place]  # the inputs', then the outputs'
    scratch_offset: int = 0  # where the launch's own workspace starts within the call's
    task: int = 0  # the position of the task that this launch belongs to
    scalars: Scalars | None = None  # None stands for the call's

    def addresses(self, bases: Sequence[int]) -> tuple[list[int], int]:
        """Give the tensors' addresses and the workspace's. A base may be a dataset, to which no offset can be added."""
        tensors = [bases[base] + offset if offset else bases[base] for base, offset in self.places]
        return tensors, bases[WORKSPACE] + self.scratch_offset

    def start(self, bases: Sequence[int], stream: int, alpha: Any, beta: Any) -> None:
        self.launch.start(*self.addresses(bases), stream, *self.scalars or (alpha, beta))


def whole_call(launch: Launch, address_count: int) -> LaunchRecord:
    """Make the record of a launch that takes the addresses of all a call's operands and results, in their order."""
    return LaunchRecord(launch, [(position, 0) for position in range(address_count)])


def records_of(program: Program, compiled: Sequence[Compiled]) -> tuple[list[LaunchRecord], int]:
    """Give the records and the bytes of workspace that they need.

    A workspace whose size is known only after compiling, such as cuTENSOR's, lies after the arena.
    """

    def locate(reference: Reference) -> Place:
        buffer, offset = reference
        return (WORKSPACE, program.offsets[buffer] + offset) if buffer.position is None else (buffer.position, offset)

    records, workspace_bytes = [], program.arena_bytes
    for number, (task, code, own) in enumerate(zip(program.tasks, compiled, program.scratch)):
        places, scratch = list(map(locate, task.references)), program.offsets[own] if own else program.arena_bytes
        records += [LaunchRecord(launch, places, scratch, number, task.scalars) for launch in code.launches]
        workspace_bytes = max(workspace_bytes, scratch + code.workspace_bytes)
    return records, workspace_bytes
