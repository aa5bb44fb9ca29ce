"""Which values share memory, and which of them get written to."""

import operator

from networkx.utils import UnionFind
from torch import fx, nn

from fxquant.ir import blocks
from fxquant.ir.facts import data_users, facts, is_metadata, op_of
from fxquant.ir.op import FRESH, MOVEMENT
from fxquant.ir.value_type import ValueType
from fxquant.normalize.spellings import describe, out_of_place
from fxquant.trace import primitives


def is_fresh(node: fx.Node) -> bool:
    op = op_of(node)
    return (
        op.kind in FRESH
        and facts(node).value_type is ValueType.TENSOR
        and not (op.inplace or op.opaque)
    )


def make_out_of_place(graph: fx.Graph, module: nn.Module) -> None:
    """Replace each in-place op whose write no one could notice, except through its target."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    arms = dict(blocks.walk(graph))
    for node, arm in arms.items():
        op = op_of(node)
        if not op.inplace or not op.inputs or not isinstance(target := op.inputs[0], fx.Node):
            continue
        users = [user for user in target.users if not blocks.are_exclusive(arm, arms[user])]
        later = [user for user in users if order[user] > order[node]]
        earlier = [user for user in users if order[user] < order[node] and not is_metadata(user)]
        makers = _makers(target, order)
        if (
            makers
            and all(blocks.runs_alike(arm, arms[maker]) for maker in makers)
            and all(blocks.is_within(arms[user], arm) for user in later)
            and all(map(is_fresh, earlier))
            and out_of_place(node)
        ):
            for user in later:
                user.replace_input_with(target, node)
            for changed in (node, *later):
                facts(changed).op = describe(changed, module)


def _makers(node: fx.Node, order: dict[fx.Node, int]) -> list[fx.Node]:
    """The ops whose fresh result it is, or is the only view of. None if others may share it."""
    while op_of(node).kind in MOVEMENT - {"split", "expand"} and not op_of(node).inplace:
        node = op_of(node).inputs[0]
        if len(data_users(node)) > 1:
            return []
    if node.target is not blocks.merge or blocks.carried_back(node):
        return [node] if is_fresh(node) else []
    makers, carries = [], node.all_input_nodes
    for source in (carry.args[0] for carry in carries):
        if not isinstance(source, fx.Node) or not (found := _makers(source, order)):
            return []
        others = (user for user in data_users(source) if user not in carries)
        if not all(is_fresh(user) and order[user] < order[node] for user in others):
            return []
        makers += found
    return makers


def written_by(node: fx.Node) -> list[fx.Node]:
    """The values that a node may write to."""
    op = op_of(node)
    if op.opaque:
        return node.all_input_nodes
    if op.inplace and not is_metadata(node):
        return [value for value in op.inputs[:1] if isinstance(value, fx.Node)]
    return []


def _stores(node: fx.Node) -> bool:
    """Whether it puts a value itself into an object, and not a copy."""
    if node.target is operator.setitem:
        container = node.all_input_nodes[0]
        is_ours = (
            isinstance(container.target, primitives.Builtin) or container.target is blocks.merge
        )
        return is_ours and facts(container).value_type is not ValueType.TENSOR
    return isinstance(node.target, primitives.Builtin) and node.target.is_setter


def mark_aliases(graph: fx.Graph) -> None:
    """Fill in each node's ``memory``, ``is_written`` and ``escapes``."""
    groups = UnionFind()
    for node in graph.nodes:
        if node.op == "get_attr":
            groups.union(node, node.target)
        elif isinstance(node.target, primitives.Lookup):
            groups.union(node, repr(node.target.steps))
        elif op_of(node).inplace and not _stores(node):
            groups.union(node, *written_by(node))
        elif not (is_fresh(node) or is_metadata(node) or node.op == "output"):
            groups.union(node, *(n for n in node.all_input_nodes if not is_metadata(n)))
    written, escaping = set[object](), set[object]()
    for node in graph.nodes:
        if op_of(node).inplace:
            written.update(groups[value] for value in written_by(node))
        elif node.target is primitives.assign:
            owner, name, _ = node.args
            written.add(groups[f"{owner.target}.{name}".lstrip(".")])
        is_kept = node.target is primitives.assign or _stores(node)
        if op_of(node).opaque or node.op == "output" or is_kept:
            escaping.update(groups[value] for value in node.all_input_nodes)
    for node in graph.nodes:
        memory = groups[node]
        facts(node).memory, facts(node).is_written = memory, memory in written
        facts(node).escapes = memory in written or memory in escaping
