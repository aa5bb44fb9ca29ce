"""Finds where a factor for each channel can move between activations and weights.

Calibration uses that for SmoothQuant before linear layers, and for cross-layer equalization of
neighbouring layers that have one scale for all their channels.
"""

from collections import defaultdict

from torch import fx

from fxquant.ir.facts import data_users, op_of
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
            plan.smoothed[name] = Channels(-1, _input_channels(plan.layers[users[0]]))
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
            plan.smoothed[name] = Channels(
                layer.layout.channel_axis,
                _input_channels(plan.layers[users[0]]),
            )
            plan.equalized[node] = name


def _reads_channels(reader: LayerPlan | None, writer: LayerPlan, quantizer: str) -> bool:
    return (
        reader is not None
        and reader.input_quantizer == quantizer
        and reader.layout.rank == writer.layout.rank
    )


def _input_channels(layer: LayerPlan) -> int:
    if layer.layout.transposed or layer.layout.kind.startswith("conv_transpose"):
        return layer.shape[0]
    return layer.shape[1] * layer.layout.groups
