"""One plan in a loop: the stationary states of many Markov chains, with the data staying on the GPU if there is one."""

import numpy as np

import tensorops as to

chains, states, steps = 20_000, 6, 100
transitions = np.random.default_rng(0).random((chains, states, states))
transitions /= transitions.sum(axis=2, keepdims=True)
start = np.full((chains, states), 1 / states)

place = to.to_device if to.device_count() else np.copy
matrices, now, following = place(transitions), place(start), place(start)
step = to.plan("ci,cij->cj", now, matrices)
for _ in range(steps):
    now, following = step(now, matrices, out=following), now

np.testing.assert_allclose(np.asarray(now), np.linalg.matrix_power(transitions, steps).mean(axis=1), rtol=1e-10)
print(f"After {steps} steps on {step.device} the result matches NumPy.")
