"""Divides a graph into passes over a block, as a value that needs its maximum has to wait."""

from adamite.engines.trace import BLOCK_REDUCTIONS, Graph, Node, Varies, ancestors


class Passes:
    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes
        self.stage: dict[int, int] = {}
        """For each node's index, how many passes must end before it can be computed."""
        for node in nodes:
            latest = max((self.stage[arg.index] for arg in node.args), default=0)
            self.stage[node.index] = latest + (node.op in BLOCK_REDUCTIONS)
        self.last = max(self.stage.values(), default=0)

        # The first pass has the most to do, so what feeds no reduction waits for the last.
        roots = [(self.last, node) for node in graph.roots]
        roots += [(self.stage[n.index] - 1, n.args[0]) for n in nodes if n.op in BLOCK_REDUCTIONS]
        home: dict[int, int] = {}
        self.nodes: list[list[Node]] = []
        """Each pass's elementwise nodes. A node is in the first pass that needs it."""
        for stage in range(self.last + 1):
            due = [root for when, root in roots if when == stage]
            found = ancestors(due, lambda n: n.varies != Varies.BY_ELEMENT or n.index in home)
            home.update((node.index, stage) for node in found)
            self.nodes.append(found)

        self.carried = {
            arg.index: arg
            for node in nodes
            for arg in node.args
            if home.get(arg.index, self.last) < home.get(node.index, 0)
        }
        """The elementwise nodes that a later pass reads."""
