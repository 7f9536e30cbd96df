"""A run of kernels, launched as one CUDA graph in which independent branches go side by side."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..cuda import streams
from ..cuda.device import Device
from ..cuda.graphs import Graph, Node
from ..engines.base import Compiled

# Which address of a call a tensor counts from, the workspace's being -1, and how many bytes on it lies.
Place = tuple[int, int]
# Calls that are in flight together have different workspaces, and launches of one graph would take turns.
_MAX_GRAPHS = 8


class Call(NamedTuple):
    code: Compiled
    places: Sequence[Place]
    scratch_offset: int

    def addresses(self, bases: Sequence[int]) -> tuple[list[int], int]:
        return [bases[base] + offset for base, offset in self.places], bases[-1] + self.scratch_offset


class Replay:
    """For calls that take no scalars. On other arrays, only the nodes that read them are rewritten."""

    def __init__(self, calls: Sequence[Call], predecessors: Sequence[Sequence[int]], device: Device) -> None:
        self._calls, self._predecessors, self._device = calls, predecessors, device
        self._users: dict[int, set[int]] = defaultdict(set)
        for number, call in enumerate(calls):
            for base in (-1, *(base for base, _ in call.places)):
                self._users[base].add(number)
        self._first_nodes: list[int] = []
        self._graphs: dict[int, tuple[Graph, list[int]]] = {}  # by workspace, with the addresses that each holds
        self._lock, self._has_run = threading.Lock(), False

    def run(self, bases: list[int], stream: int) -> None:
        # One call does not repay a graph, and a user's graph takes the kernels themselves.
        if not self._has_run or streams.is_capturing(stream):
            self._has_run = True
            for call in self._calls:
                call.code.run(*call.addresses(bases), stream, 1, 0)
            return
        wanted = list(map(bases.__getitem__, self._users))
        with self._lock:
            key = (
                bases[-1] if bases[-1] in self._graphs or len(self._graphs) < _MAX_GRAPHS else next(iter(self._graphs))
            )
            # Taken out meanwhile, so that an interrupt leaves no half-rewritten graph behind.
            graph, held = self._graphs.pop(key) if key in self._graphs else (self._build(bases), wanted)
            if held != wanted:
                stale = (users for users, old, new in zip(self._users.values(), held, wanted) if old != new)
                for number in set().union(*stale):
                    for n, node in enumerate(self._nodes(number, bases), self._first_nodes[number]):
                        graph.replace(n, node)
            graph.launch(stream)
            self._graphs[bases[-1]] = graph, wanted

    def _nodes(self, number: int, bases: list[int]) -> list[Node]:
        call = self._calls[number]
        assert call.code.nodes is not None
        return call.code.nodes(*call.addresses(bases))

    def _build(self, bases: list[int]) -> Graph:
        nodes: list[Node] = []
        edges, firsts = [], [0]
        for number, earlier in enumerate(self._predecessors):
            nodes += self._nodes(number, bases)
            firsts.append(len(nodes))
            edges += [(firsts[n + 1] - 1, firsts[number]) for n in earlier]
            edges += [(n - 1, n) for n in range(firsts[number] + 1, len(nodes))]
        self._first_nodes = firsts
        return Graph(nodes, edges, self._device)
