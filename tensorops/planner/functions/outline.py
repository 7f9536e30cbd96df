"""The backward pass over the statements: which are stored, what each one's step reads, and the layouts wanted."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ...core.functions.graph import Statement, View, count_uses, in_order
from ...core.functions.windows import Window
from .fusing import Fused, Fuser
from .prices import Prices
from .products import Tree, tree_of, wanted_order
from .sorting import behind_copies, is_pointwise


def for_source(view: View, layout: Window) -> Window | None:
    """Given where a view's elements lie, tell where its statement's do. The view must show each of them once."""
    own = layout.reshaped(view.shape) if view.is_whole else None
    return own and own.permuted(view.window.slowest_first)


class Outline:
    """A layout is a window that gives the offset of each of a statement's elements, in C order."""

    def __init__(
        self,
        roots: Sequence[View],
        root_layouts: Sequence[Window],
        given: Mapping[Statement, Window],
        prices: Prices,
        most_temporaries: int,
    ) -> None:
        """`given` has the layouts of the call's arrays."""
        statements, self._given = in_order(roots), given
        self._uses = count_uses(statements, roots)
        self.readers = Counter(view.source for view in roots if view.source.op != "number")  # of stored statements
        self.fuser = Fuser(statements, self.readers, prices, most_temporaries)
        self.fused: dict[Statement, Fused] = {}
        self.trees: dict[Statement, Tree] = {}
        self.reads: dict[Statement, list[Statement]] = {}
        self.wishes: dict[Statement, Window] = {}
        for view, layout in zip(roots, root_layouts):
            self._wish(view, layout)
        for statement in reversed(statements):
            if statement in self.readers:
                self.reads[statement] = list(dict.fromkeys(self._reads(statement)))
                self.readers.update(self.reads[statement])
        self.stored = [statement for statement in statements if statement in self.readers]

    def _wish(self, view: View, layout: Window | None) -> None:
        """The last reader has its way."""
        if layout and (own := for_source(view, layout)):
            self.wishes.setdefault(view.source, own)

    def is_written_by_reader(self, view: View, reader: Statement) -> bool:
        """Whether a patch has this piece computed straight into its place."""
        source = view.source
        is_own = view.is_whole and self._uses[source] == 1 and source.is_constant == reader.is_constant
        return is_own and (is_pointwise(source) or source.op in ("dense", "accumulate")) and source.op != "number"

    def _reads(self, statement: Statement) -> list[Statement]:
        if is_pointwise(statement):
            return self._pointwise_reads(statement)
        if statement.op == "dense":
            return self._dense_reads(statement)
        found = []
        for position, view in enumerate(statement.views):
            if position == 0:
                self._wish(view, self.wishes.get(statement))
            if position and statement.op == "accumulate":
                found += self._dense_reads(behind_copies(view.source))
            elif position and self.is_written_by_reader(view, statement):
                found += self._reads(view.source)
            elif view.source.op != "number":
                found.append(view.source)
        return found

    def _pointwise_reads(self, statement: Statement) -> list[Statement]:
        fused = self.fused[statement] = self.fuser.fuse(statement)
        if statement.op == "copy" and len(fused.inside) == 1:  # It may then be the same memory as its source.
            self._wish(statement.views[0], self.wishes.get(statement, Window.dense(statement.shape)))
        return list(fused.loaded)

    def _dense_reads(self, statement: Statement) -> list[Statement]:
        tree = self.trees[statement] = tree_of(statement, self._uses)
        for member in tree.members:
            for view, other in zip(member.views, member.views[::-1]):
                known = self._given.get(other.source)
                if order := wanted_order(view, member, known and other.window.through(known)):
                    self.wishes.setdefault(view.source, order)
        return [view.source for view in tree.factors]
