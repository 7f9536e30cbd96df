"""What the planner is asked."""

from dataclasses import dataclass

from ..core import dtypes
from ..core.exponents import EXPONENT, Goal
from ..core.layout import Layout
from ..core.notation import Mode
from ..core.problem import Scaling

# A plan is taken to run this often, so a kernel is compiled for it unless the gain is well under a microsecond.
MANY_CALLS = 10**6
# Each pair holds the position of an input, and that of an earlier input that is the same array.
Aliases = tuple[tuple[int, int], ...]


def scalar_type(dtype: str, result_dtype: str) -> str:
    """The type in which alpha and beta are applied."""
    return dtypes.arithmetic(dtypes.promote([dtype, result_dtype]))


@dataclass(frozen=True)
class Request:
    """An operation on particular layouts. Modes are numbered; `names` has the user's labels."""

    terms: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    extents: tuple[int, ...]
    names: tuple[Mode, ...]
    inputs: tuple[Layout, ...]
    result: Layout
    dtype: str
    reduce: str = "add"
    combine: str = "mul"
    scaling: Scaling = Scaling.NONE
    any_order: bool = False  # the planner may lay the result out as it likes
    overlaps: bool = False  # the result shares memory with an input
    aliases: Aliases = ()
    moved: tuple[int, ...] = ()  # inputs, and after them the result, that lie elsewhere and come a slice at a time
    calls: int = MANY_CALLS  # over which the time to plan and compile is spread
    repeats: int = 0  # if not 0: about how many sets of operands each launch takes, through tables of addresses
    exponent: Goal | None = None  # if set, the result is a mantissa, and its exponent goes to one more address
    headroom: int = 0  # that mantissa leaves so many doublings for the sum over slices
    guards_signs: bool = False  # it is a max-product that a negative value would make wrong

    def results(self, first: Layout) -> tuple[Layout, ...]:
        """List a program's results, given the layout that it has chosen for the first."""
        return (first, EXPONENT) if self.exponent else (first,)

    @property
    def scalar_type(self) -> str:
        return scalar_type(self.dtype, self.result.dtype)
