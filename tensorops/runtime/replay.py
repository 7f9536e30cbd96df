"""A run of kernels, launched as one CUDA graph in which independent branches go side by side."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..cuda import streams
from ..cuda.device import Device
from ..cuda.graphs import Graph, Node
from ..engines.base import Launch
from ..program.arena import predecessors
from ..program.launches import WORKSPACE, LaunchRecord, whole_call
from ..program.steps import Program

_MOST_TASKS = 512
# Each workspace gets a graph of its own, because launches of one graph take turns even on different streams.
_MAX_GRAPHS = 8


def with_replays(
    program: Program, records: Sequence[LaunchRecord], address_count: int, device: Device, fewest_tasks: int = 2
) -> list[LaunchRecord]:
    """Replace each run of kernels by a Replay. A call has so many operands and results together."""

    def can_replay(task: list[LaunchRecord]) -> bool:
        return all(record.launch.can_join_graph for record in task)

    schedule: list[LaunchRecord] = []
    tasks = (list(own) for _, own in itertools.groupby(records, lambda record: record.task))
    for is_replayed, run in itertools.groupby(tasks, can_replay):
        while part := list(itertools.islice(run, _MOST_TASKS)):
            members = [record for task in part for record in task]
            if is_replayed and len(part) >= fewest_tasks:
                members = [whole_call(Replay(members, _edges(program, members), device), address_count)]
            schedule += members
    return schedule


def _edges(program: Program, records: Sequence[LaunchRecord]) -> list[tuple[int, int]]:
    """A task's launches follow one another, and its first waits for the last of each task that it depends on."""
    first_task = records[0].task
    waits = predecessors(program, range(first_task, records[-1].task + 1))
    last_of = {record.task - first_task: n for n, record in enumerate(records)}
    edges = []
    for n, record in enumerate(records):
        continues = n > 0 and records[n - 1].task == record.task
        edges += [(n - 1, n)] if continues else [(last_of[task], n) for task in waits[record.task - first_task]]
    return edges


class Replay(Launch):
    """Launches its records as one graph. When a call's addresses or scalars change, their users are rewritten."""

    def __init__(self, records: Sequence[LaunchRecord], edges: Sequence[tuple[int, int]], device: Device) -> None:
        self.records, self.edges, self._device = records, edges, device
        self._users: dict[int, set[int]] = defaultdict(set)  # by a base's position
        for number, record in enumerate(records):
            for base in (WORKSPACE, *(base for base, _ in record.places)):
                self._users[base].add(number)
        self._scaled = {n for n, record in enumerate(records) if record.launch.holds_scalars and not record.scalars}
        self._graphs: dict[int, tuple[Graph, list[Any]]] = {}  # by workspace, each with what its nodes hold
        self._lock, self._has_run = threading.Lock(), False

    def start(self, addresses: Sequence[int], workspace: int, stream: int, alpha: Any, beta: Any) -> None:
        bases = [*addresses, workspace]
        # Launch the kernels one by one on the first call, since building a graph would not repay a single call.
        # Do the same during a user's capture, whose own graph must receive the kernels.
        if not self._has_run or (stream and streams.is_capturing(stream)):
            self._has_run = True
            for record in self.records:
                record.start(bases, stream, alpha, beta)
            return

        def node(number: int) -> Node:
            record = self.records[number]
            return record.launch.node(*record.addresses(bases), *record.scalars or (alpha, beta))

        # Scalars are compared as text, which tells 0.0 from -0.0.
        wanted = [*map(bases.__getitem__, self._users), self._scaled and repr((alpha, beta))]
        with self._lock:
            has_room = workspace in self._graphs or len(self._graphs) < _MAX_GRAPHS
            # The graph is taken out while it changes, so that an interrupt leaves no half-rewritten one behind.
            graph, held = self._graphs.pop(workspace if has_room else next(iter(self._graphs)), (None, wanted))
            graph = graph or Graph(list(map(node, range(len(self.records)))), self.edges, self._device)
            if held != wanted:
                every = *self._users.values(), self._scaled
                for number in set().union(*(users for users, old, new in zip(every, held, wanted) if old != new)):
                    graph.replace(number, node(number))
            graph.launch(stream)
            self._graphs[workspace] = graph, wanted
