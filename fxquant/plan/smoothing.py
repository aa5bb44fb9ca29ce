"""Where the rules of version 1 let a factor for each channel move into the weights.

That is before linear layers, and between neighbouring layers that have one scale for all their
channels. ``balancing.py`` has today's rules.
"""

from collections import defaultdict

from torch import fx

from fxquant.ir.facts import data_users, op_of
from fxquant.plan.channels import read_by
from fxquant.plan.data import Channels, LayerPlan, Plan
from fxquant.plan.units import Units


def mark(plan: Plan, units: Units) -> None:
    readers = defaultdict[str, list[fx.Node]](list)
    for user, edges in plan.edges.items():
        for edge in edges.values():
            if edge.action == "quantize":
                readers[edge.quantizer].append(user)
    for name, users in readers.items():
        if all(user in plan.layers and op_of(user).kind == "linear" for user in users):
            plan.smoothed[name] = Channels(*read_by(plan.layers[users[0]]))
    for node, layer in plan.layers.items():
        unit = units.of[node]
        others = [op_of(n).kind for n in unit.nodes if n is not node and n is not layer.norm]
        # Only ReLU lets a positive factor through.
        if (
            layer.format.codes.block.separates_rows
            or unit.last not in plan.outputs
            or set(others) - {"relu", "pad"}
        ):
            continue
        users, name = data_users(unit.last), plan.outputs[unit.last]
        if users and all(_reads_channels(plan.layers.get(user), layer, name) for user in users):
            plan.smoothed[name] = Channels(*read_by(plan.layers[users[0]]))
            plan.equalized[node] = name


def _reads_channels(reader: LayerPlan | None, writer: LayerPlan, quantizer: str) -> bool:
    return (
        reader is not None
        and reader.input_quantizer == quantizer
        and reader.layout.rank == writer.layout.rank
    )
