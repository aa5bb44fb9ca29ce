"""What several back ends read from a captured graph."""

from torch import fx

from fxquant.deployment.labels import CUSTOM, LABEL


def label_of(node: fx.Node) -> str | None:
    """The name of the op that a node is part of, if the plan runs that op in integers."""
    return node.meta.get(CUSTOM, {}).get(LABEL)
