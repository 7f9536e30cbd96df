"""CUDA graphs of our own kernels.

They are built node by node. Capturing would admit the libraries' kernels too, but while any stream is
being captured, another thread's torch.cuda.synchronize() fails, and a library must not cause that.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core import needs
from .device import Device, check, driver
from .kernels import Kernel, parameters_at
from .lifetimes import free_with


class Node(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    arguments: bytes


def _described(node: Node) -> Any:
    """Valid until this thread next describes or launches a kernel."""
    described = driver().CUDA_KERNEL_NODE_PARAMS()
    described.func, described.sharedMemBytes = node.kernel.function, node.kernel.shared_bytes
    described.gridDimX, described.gridDimY, described.gridDimZ = node.blocks, 1, 1
    described.blockDimX, described.blockDimY, described.blockDimZ = node.threads, 1, 1
    described.kernelParams = parameters_at(node.arguments)
    return described


def _connect(graph: Any, earlier: list[Any], later: list[Any], overlaps: bool) -> None:
    api, count = driver(), len(earlier)
    # CUDA 12 has two functions, and drivers before 12.3 lack the one whose edges have data. CUDA 13 has only that one.
    with_data = getattr(api, "cuGraphAddDependencies_v2", None)
    if with_data and not overlaps:
        check(api.cuGraphAddDependencies(graph, earlier, later, count))
        return
    kind = api.CUgraphEdgeData()
    if overlaps:
        kind.from_port = api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        kind.type = int(api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    check((with_data or api.cuGraphAddDependencies)(graph, earlier, later, [kind] * count, count))


class Graph:
    """Use with the device current, from one thread at a time."""

    def __init__(self, nodes: Sequence[Node], edges: Sequence[tuple[int, int]], device: Device) -> None:
        api = driver()
        graph = check(api.cuGraphCreate(0))
        free_with(self, device, api.cuGraphDestroy, graph)
        self._nodes = [check(api.cuGraphAddKernelNode(graph, None, 0, _described(node))) for node in nodes]
        if edges:
            earlier, later = ([self._nodes[n] for n in ends] for ends in zip(*edges))
            overlaps = nodes[0].kernel.overlaps_predecessor and not needs.unmet("overlap in graphs", device.target)
            _connect(graph, earlier, later, overlaps)
        self._executable = check(api.cuGraphInstantiate(graph, 0))
        # The driver lets a launch that is still queued finish.
        free_with(self, device, api.cuGraphExecDestroy, self._executable)
        self._launch = api.cuGraphLaunch

    def replace(self, number: int, node: Node) -> None:
        """Launches that are already queued keep the old arguments."""
        check(driver().cuGraphExecKernelNodeSetParams(self._executable, self._nodes[number], _described(node)))

    def launch(self, stream: int) -> None:
        check(self._launch(self._executable, stream))
