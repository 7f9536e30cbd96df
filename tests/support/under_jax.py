"""Making our engines run every contraction under jit, however small, and on XLA's CPU backend too."""

from contextlib import contextmanager

import jax
import pytest
from jax.interpreters import mlir

from tensorops import caches
from tensorops.api.jax import callback, lowering, planning
from tensorops.api.jax.primitive import contract_p
from tensorops.arrays import HOST


def _forget():
    jax.clear_caches()
    caches.clear_all()


@contextmanager
def on_our_engines(device):
    """Gives a list that grows by one at each call from XLA. The CPU takes the lowering and the callback of a GPU."""
    calls, run = [], callback.Callback._run

    def counted(*arguments):
        calls.append(arguments[0])
        run(*arguments)

    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices(device)[0]):
        patch.setattr(callback.Callback, "_run", counted)
        patch.setattr(planning.Job, "wins_on", lambda job, device: all(0 not in shape for shape in job.shapes))
        if device == "cpu":
            patch.setattr(lowering, "devices_of", lambda backend: (HOST,))
            mlir.register_lowering(contract_p, lowering.lower_for_gpus, platform="cpu")
        _forget()
        try:
            yield calls
        finally:
            mlir.register_lowering(contract_p, lowering.lower_by_xla, platform="cpu")
            _forget()
