"""whcn->cwhn through the operation builder, and then in one line through contract."""

import numpy as np

import tensorops as to

a = to.TensorDescriptor("whcn", (2, 3, 2, 2), "float32", order="F", alignment=128)
c = to.TensorDescriptor("cwhn", (2, 2, 3, 2), "float32", order="F", alignment=128)
operation = to.Operation.permutation(a, out=c)
preference = to.PlanPreference()
plan = operation.plan(preference, memory_limit=operation.estimate_workspace("min", preference))
print(plan.explain())

values = np.arange(24, dtype="float32").reshape(a.extents, order="F")
expected = np.einsum("whcn->cwhn", values)

on_gpu = plan.device != "cpu"
stream = to.Stream() if on_gpu else None
operand = to.to_device(values, stream=stream) if on_gpu else values
np.testing.assert_array_equal(np.asarray(plan(operand, stream=stream)), expected)
print("The plan's result matches NumPy.")

np.testing.assert_array_equal(np.asarray(to.contract("whcn->cwhn", operand)), expected)
print("contract's result matches NumPy.")
