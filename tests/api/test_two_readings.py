"""A word beside an ellipsis can be read as one axis or as its letters."""

import numpy as np
import pytest

import tensorops as to
from tensorops.arrays import to_host

AMBIGUOUS = [
    ("... dim, ... dim -> ...", [(2, 3, 4)] * 2),
    ("b ch ... -> b ... ch", [(2, 3, 3, 3)]),
    ("... ij -> ...", [(2, 3, 4)]),
]


@pytest.mark.parametrize("subscripts, shapes", AMBIGUOUS)
def test_two_readings_that_differ_are_refused_but_einsum_takes_numpys(subscripts, shapes, backend, rng):
    arrays = [rng.integers(-3, 4, shape).astype("float32") for shape in shapes]
    operands = list(map(backend.put, arrays))
    for _ in range(3):
        got = to.einsum(subscripts, *operands)
        np.testing.assert_array_equal(to_host(got), np.einsum(subscripts, *arrays), strict=True)
        for function in to.contract, to.plan, to.verify:
            with pytest.raises(ValueError, match=r"may be one axis or \d.*remove the spaces"):
                function(subscripts, *operands)


@pytest.mark.parametrize(
    "subscripts, shapes, letters",
    [
        ("... dim, ... dim -> ...", [(2, 3)] * 2, "...d,...d->..."),  # The letters do not fit.
        ("... dim_, ... dim_ -> ...", [(2, 3, 4, 5)] * 2, "...d,...d->..."),
        ("... ij, ... jk -> ... ik", [(2, 3, 4), (2, 4, 5)], "...ij,...jk->...ik"),  # The words do not.
        ("... ij, ... ij -> ... ij", [(2, 3, 4)] * 2, "...,...->..."),  # The two agree.
        ("...ij, ...ij -> ...", [(2, 3, 4)] * 2, "...ij,...ij->..."),  # No word stands apart.
    ],
)
def test_one_reading_is_taken(subscripts, shapes, letters, rng):
    arrays = [rng.integers(-3, 4, shape) for shape in shapes]
    for function in to.contract, to.einsum:
        np.testing.assert_array_equal(function(subscripts, *arrays), np.einsum(letters, *arrays), strict=True)


def test_einsum_keeps_numpys_reading_when_compiled():
    torch = pytest.importorskip("torch")
    x = torch.arange(24.0).reshape(2, 3, 4)
    compiled = torch.compile(lambda x: to.einsum("... ij -> ...", x), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), x.sum((1, 2)))
