"""A mask or a unit is refused wherever it hides, and the same containers work without one."""

from collections import deque

import numpy as np
import pytest

import tensorops as to


class Variable:
    """Like a NetCDF variable, whose `units` is only a note."""

    units = "m"

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


def lazy(values):
    return pytest.importorskip("dask.array").from_array(values, 2)


CONTAINERS = {
    "list": lambda x: [x],
    "nested": lambda x: ([[0, 0, 0]], (x,)),
    "deque": lambda x: deque([x]),
    "elements": list,
    "wrapper": Variable,
    "listed wrapper": lambda x: [Variable(x)],
    "dask": lazy,
    "listed dask": lambda x: [lazy(x)],
}


def total(operand):
    return to.contract("...i->...", operand).sum()


@pytest.mark.parametrize("container", CONTAINERS)
def test_masks(container):
    wrap = CONTAINERS[container]
    assert total(wrap(np.ma.masked_greater([1.0, 2.0, 4.0], 10))) == 7
    hiding = wrap(np.ma.masked_greater([1.0, 2.0, 1e30], 10))
    for call in (total, lambda x: to.plan("...i->...", x), lambda x: to.verify("...i->...", x)):
        with pytest.raises(TypeError, match="lose its mask"):
            call(hiding)


def quantity(name):
    class Quantity(np.ndarray):
        unit = name

        def __array_function__(self, *arguments):
            return super().__array_function__(*arguments)

    return np.arange(3.0).view(Quantity)


def test_units():
    assert total(quantity("dimensionless")) == total(quantity(None)) == 3
    for operand in (quantity("km"), [quantity("km")]):
        with pytest.raises(TypeError, match="lose its unit, km"):
            total(operand)


class Proxy:
    """Like Pint's quantity, which passes on the attributes of its array, DLPack's among them."""

    def __init__(self, values, units):
        self.values, self.units = values, units

    def __array_function__(self, *arguments):
        return NotImplemented

    def __getattr__(self, name):
        return getattr(self.values, name)


def test_nothing_is_lost_through_dlpack():
    x = np.arange(3.0)
    assert total(Proxy(x, "dimensionless")) == 3
    for operand, loss in (Proxy(x, "km"), "unit, km"), (Proxy(np.ma.masked_greater(x, 1), ""), "mask"):
        for call in (total, lambda x: to.plan("i->", x), lambda x: to.blas.dot(x, x)):
            with pytest.raises(TypeError, match=f"lose its {loss}"):
                call(operand)


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(TypeError, match="a list cannot be read as an array"):
        total(loop)


def test_a_cluster_does_not_drop_a_mask():
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "n_workers": 1, "dashboard_address": None, "protocol": "inproc://"}
    with distributed.Client(**options) as client, pytest.raises(TypeError, match="lose its mask"):
        to.distributed.contract("i->", lazy(np.ma.masked_greater([1.0, 2.0, 1e30], 10)), client=client)


def test_a_quantity_inside_a_labelled_array_is_refused():
    xarray, pint = pytest.importorskip("xarray"), pytest.importorskip("pint")
    with pytest.raises(ValueError, match="lose its unit"):
        to.contract("i->", xarray.DataArray(pint.Quantity(np.ones(3), "m")))
    assert to.contract("i->", xarray.DataArray(np.ones(3))) == 3
