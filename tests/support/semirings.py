"""The other semirings, term by term."""

import functools

import numpy as np

# The sum, the product and the zero.
DEFINITIONS = {
    "max-plus": (np.maximum, np.add, -np.inf),
    "min-plus": (np.minimum, np.add, np.inf),
    "max-product": (np.maximum, np.multiply, 0),
    "log-sum-exp": (np.logaddexp, np.add, -np.inf),
    "or-and": (np.logical_or, np.logical_and, False),
}


def brute_force(subscripts, operands, semiring):
    """Every term is formed, in double precision."""
    add, multiply, zero = DEFINITIONS[semiring]
    inputs, output = subscripts.split("->")
    modes = output + "".join(sorted(set(inputs) - set(output + ",")))
    spread = []
    for term, operand in zip(inputs.split(","), operands):
        own = "".join(mode for mode in modes if mode in term)
        diagonal = np.einsum(f"{term}->{own}", operand if operand.dtype == bool else operand.astype(float))
        spread.append(np.expand_dims(diagonal, [n for n, mode in enumerate(modes) if mode not in term]))
    with np.errstate(invalid="ignore"):
        terms = np.asarray(functools.reduce(multiply, spread))
        terms = terms.reshape(*terms.shape[: len(output)], int(np.prod(terms.shape[len(output) :])))
        return np.asarray(add.reduce(terms, -1) if terms.shape[-1] else np.full(terms.shape[:-1], zero))
