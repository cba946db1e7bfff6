"""Builds the control-flow graph of a PTX function, and finds the statements that each conditional branch controls."""

from collections.abc import Iterator, Sequence


class ControlFlowGraph:
    """Represents a graph in which `successors[i]` may follow node `i`, and node `len(successors)` is the exit."""

    def __init__(self, successors: Sequence[Sequence[int]]) -> None:
        self._successors = successors
        self.exit_node = len(successors)
        # For each node, a bit set of the nodes that lie on every path from it to the exit.
        self._post_dominators = [(2 << self.exit_node) - 1] * self.exit_node + [1 << self.exit_node]
        has_changed = True
        while has_changed:
            has_changed = False
            for node in reversed(range(self.exit_node)):
                post_dominators = self._intersect_successors(node) | 1 << node
                has_changed |= post_dominators != self._post_dominators[node]
                self._post_dominators[node] = post_dominators
        self._node_by_post_dominators = {bit_set: node for node, bit_set in enumerate(self._post_dominators)}

    def find_join(self, branch: int) -> int:
        """Return the immediate post-dominator of `branch`, where its paths meet again."""
        strict_post_dominators = self._post_dominators[branch] & ~(1 << branch)
        return self._node_by_post_dominators.get(strict_post_dominators, self.exit_node)

    def iterate_controlled_nodes(self, branch: int) -> Iterator[int]:
        """Yield each node that lies on a path from `branch` to its join."""
        visited = {self.find_join(branch), self.exit_node}
        pending = list(self._successors[branch])
        while pending:
            node = pending.pop()
            if node not in visited:
                visited.add(node)
                pending += self._successors[node]
                yield node

    def _intersect_successors(self, node: int) -> int:
        intersection = -1
        for successor in self._successors[node]:
            intersection &= self._post_dominators[successor]
        return intersection
