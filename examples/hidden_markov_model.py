"""Decoding a hidden Markov model with gradients: its likeliest states, and each state's probability. Needs PyTorch."""

import itertools

import numpy as np
import torch

import tensorops as to

# A casino now and then swaps a fair die for one that favours the six.
start = np.array([0.5, 0.5])
moves = np.array([[0.95, 0.05], [0.1, 0.9]])
dice = np.array([[1 / 6] * 6, [0.1] * 5 + [0.5]])
rng, states = np.random.default_rng(0), [0]
while len(states) < 150:
    states.append(rng.choice(2, p=moves[states[-1]]))
rolls = [rng.choice(6, p=dice[state]) for state in states]

# Mode t is the die at roll t. The operands hold logarithms of probabilities.
evidence = torch.tensor(np.log(dice.T[rolls]), requires_grad=True)
first, move = torch.tensor(np.log(start)), torch.tensor(np.log(moves))
factors = [(first, [0]), *((row, [t]) for t, row in enumerate(evidence))]
factors += [(move, [t - 1, t]) for t in range(1, len(rolls))]


def gradient_in(semiring):
    return torch.autograd.grad(to.contract(*itertools.chain(*factors), [], semiring=semiring), evidence)[0].numpy()


likeliest = gradient_in("max-plus").argmax(1)  # It is 1 along the best sequence of states, and 0 elsewhere.
marginals = gradient_in("log-sum-exp")

# The check is the forward-backward algorithm, and Viterbi's score. Two sequences may tie for that.
seen = dice.T[rolls]
forward, backward, best = [start * seen[0]], [np.ones(2)], start * seen[0]
for ahead, behind in zip(seen[1:], seen[:0:-1]):
    forward.append(forward[-1] @ moves * ahead)
    backward.insert(0, moves @ (behind * backward[0]))
    best = (best[:, None] * moves).max(0) * ahead
np.testing.assert_allclose(marginals, np.multiply(forward, backward) / forward[-1].sum())
score = start[likeliest[0]] * moves[likeliest[:-1], likeliest[1:]].prod() * dice[likeliest, rolls].prod()
np.testing.assert_allclose(score, best.max())
print(f"The likeliest states name the right die for {np.mean(likeliest == states):.0%} of the rolls: matches NumPy.")
