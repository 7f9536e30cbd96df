"""What the primitive becomes in an XLA program: a callback that runs our plan, or XLA's own operations."""

from typing import Any

from jax.interpreters import mlir

from ... import caches
from .callback import Callback
from .contraction import Contraction, by_xla
from .planning import Job

lower_by_xla = mlir.lower_fun(by_xla, multiple_results=False)


def lower_for_gpus(context: Any, *values: Any, contraction: Contraction) -> Any:
    module = context.module_context
    # An exported program must run without this process, and XLA would gather sharded operands for a callback.
    if not module.lowering_parameters.for_export and _sees_whole_arrays(module.axis_context):
        shapes = tuple(kind.shape for kind in context.avals_in)
        types = tuple(kind.dtype.name for kind in context.avals_in)
        if callback := _callback(contraction, shapes, types, devices_of(module.backend)):
            return mlir.lower_fun(callback, multiple_results=False)(context, *values)
    return lower_by_xla(context, *values, contraction=contraction)


def _sees_whole_arrays(axes: Any) -> bool:
    """Whether XLA has nothing left to partition: on one device, or inside a shard_map over the whole mesh."""
    if isinstance(axes, mlir.SPMDAxisContext):
        return all(size == 1 or name in axes.manual_axes for name, size in axes.mesh.shape.items())
    return isinstance(axes, mlir.ShardingContext) and axes.num_devices == 1


def devices_of(backend: Any) -> tuple[int, ...]:
    """All of this process's GPUs, since JAX may run one lowered program on any of them."""
    devices = () if backend is None else backend.local_devices()  # A program for an abstract mesh has no backend.
    return tuple(device.local_hardware_id for device in devices if device.platform in ("gpu", "cuda"))


@caches.bounded(256)
def _callback(
    contraction: Contraction, shapes: tuple[tuple[int, ...], ...], types: tuple[str, ...], devices: tuple[int, ...]
) -> Callback | None:
    job = Job(contraction, shapes, types)
    if not devices or not job.wins_on(devices[0]):
        return None
    return Callback(
        contraction.subscripts,
        {device: job.executable(device) for device in devices},
        contraction.shape(shapes),
        contraction.dtype,
    )
