"""The order of a function's tasks that needs least memory."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

from ...program.steps import Buffer, Task


def _earlier(tasks: Sequence[Task]) -> list[set[int]]:
    """For each task, those that must come before it."""
    writer: dict[Buffer, int] = {}
    readers: dict[Buffer, list[int]] = defaultdict(list)
    found = []
    for n, task in enumerate(tasks):
        before = {writer[buffer] for buffer in (*task.inputs, *task.outputs) if buffer in writer}
        found.append(before.union(*(readers.pop(buffer, ()) for buffer in task.outputs)))
        for buffer in task.inputs:
            readers[buffer].append(n)
        writer.update(dict.fromkeys(task.outputs, n))
    return found


def _depth_first(tasks: Sequence[Task], earlier: Sequence[set[int]]) -> list[int]:
    """Each task's place if it runs only once it is needed, and the branch that needs most memory goes first."""
    needs: list[int] = []
    for task, before in zip(tasks, earlier):
        needs.append(max([sum(buffer.nbytes for buffer in _temporaries(task)), *(needs[n] for n in before)]))
    awaited = set().union(*earlier)
    places: dict[int, int] = {}
    waiting = [n for n in reversed(range(len(tasks))) if n not in awaited]
    while waiting:
        if missing := [n for n in earlier[waiting[-1]] if n not in places]:
            waiting += sorted(missing, key=lambda n: (needs[n] - tasks[n].output.nbytes, -n))
        else:
            places.setdefault(waiting.pop(), len(places))
    return [places[n] for n in range(len(tasks))]


def _temporaries(task: Task) -> set[Buffer]:
    return {buffer for buffer, _ in task.references if buffer.position is None}


def _scheduled(tasks: Sequence[Task], earlier: Sequence[set[int]], keys: Sequence[int]) -> tuple[int, list[int]]:
    """Follow the keys, but first run any task that frees as much as it takes. Gives the peak, and the order."""
    later, touching = defaultdict(list), defaultdict(list)
    touched = list(map(_temporaries, tasks))
    for n in range(len(tasks)):
        for other in earlier[n]:
            later[other].append(n)
        for buffer in touched[n]:
            touching[buffer].append(n)
    missing = list(map(len, earlier))
    left = Counter({buffer: len(users) for buffer, users in touching.items()})
    live: set[Buffer] = set()

    def entry(n: int) -> tuple[bool, int, int]:
        growth = sum(buffer.nbytes * ((buffer not in live) - (left[buffer] == 1)) for buffer in touched[n])
        return growth > 0, keys[n], n

    ready = sorted(entry(n) for n in range(len(tasks)) if not missing[n])
    order: dict[int, None] = {}
    taken = peak = 0
    while ready:
        if (n := heapq.heappop(ready)[-1]) in order:
            continue
        order[n] = None
        taken += sum(buffer.nbytes for buffer in touched[n] - live)
        live |= touched[n]
        peak = max(peak, taken + tasks[n].candidate.workspace_bytes)
        left.subtract(touched[n])
        taken -= sum(buffer.nbytes for buffer in touched[n] if not left[buffer])
        for other in later[n]:
            missing[other] -= 1
        last_users = [other for buffer in touched[n] if left[buffer] == 1 for other in touching[buffer]]
        for other in (*later[n], *last_users):
            if not missing[other] and other not in order:
                heapq.heappush(ready, entry(other))
    return peak, list(order)


def in_thrifty_order(tasks: Sequence[Task], as_written: Sequence[int]) -> list[Task]:
    earlier = _earlier(tasks)
    orders = [_scheduled(tasks, earlier, keys) for keys in (as_written, _depth_first(tasks, earlier))]
    return [tasks[n] for n in min(orders, key=lambda order: order[0])[1]]
