"""A problem as a call of a public function."""

import numpy as np

import tensorops as to
from support.backends import Torch


def put(problem, array):
    return Torch("cpu").put(array) if problem.in_torch else array


def fetch(array):
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    name, array = str(array.dtype).removeprefix("torch."), array.detach()
    return (array.float() if name == "bfloat16" else array).numpy(force=True).astype(name)


def _written(problem):
    """Gives the leading arguments for some operands, in one of the notations."""
    terms, output, modes = problem.terms, problem.output, "".join(problem.terms)
    if problem.happens(0.1, "interleaved"):
        *lists, last = ([ord(mode) - ord("a") for mode in term] for term in (*terms, output))
        return lambda operands: [*(item for pair in zip(operands, lists) for item in pair), last]
    text = f"{','.join(terms)}->{output}"
    if output == "".join(sorted(mode for mode in modes if modes.count(mode) == 1)) and problem.happens(0.5, "implicit"):
        text = ",".join(terms)
    elif output and all(term.count(output[0]) < 2 for term in terms) and problem.happens(0.15, "ellipsis"):
        text = text.replace(output[0], "...")
    return lambda operands: [text, *operands]


def function_of(problem, examples, example_out):
    """A function of the operands and `out`."""
    front, terms, options = problem.front, problem.terms, problem.options
    scalars = {name: x for name, x, default in (("alpha", problem.alpha, 1), ("beta", problem.beta, 0)) if x != default}
    if scalars and problem.dtype != "bool" and problem.dtype[0] != "u" and problem.happens(0.2, "array scalars"):
        scalars = {name: put(problem, np.array(x)) for name, x in scalars.items()}
    if front == "transpose":
        return lambda operands, out: to.transpose(*operands, [terms[0].index(mode) for mode in problem.output])
    if front == "tensordot":
        axes = [[term.index(mode) for mode in "kl" if mode in term] for term in terms]
        return lambda operands, out: to.tensordot(*operands, axes)
    if front == "matmul":
        return lambda operands, out: to.matmul(*operands, out, **options)
    if front == "gemm":
        turns = {"trans_a": "NT"[terms[0] == "ki"], "trans_b": "NT"[terms[1] == "jk"]}
        return lambda operands, out: to.blas.gemm(*operands, out, **turns, **scalars, **options)
    written = _written(problem)
    if front != "plan":
        return lambda operands, out: getattr(to, front)(*written(operands), out=out, **scalars, **options)

    constants = []
    if not problem.derivative and len(examples) > 1 and problem.happens(0.35, "constants"):
        constants = problem.dice.sample(range(len(examples)), problem.dice.randrange(1, len(examples)))
    plan = to.plan(*written(examples), out=example_out, constants=constants, **options)
    is_mapped = not problem.derivative and problem.happens(0.1, "map")
    if not is_mapped and not problem.derivative and problem.happens(0.1, "workspace"):
        scalars["workspace"] = put(problem, np.full(plan.workspace_size, 255, np.uint8))

    def call(operands, out):
        variables = [x for n, x in enumerate(operands) if n not in constants]
        if is_mapped:
            return plan.map([variables], out=None if out is None else [out], **scalars)[0]
        return plan(*variables, out=out, **scalars)

    return call
