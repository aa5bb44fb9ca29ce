"""Python code may call any layer, or use any weight, by itself. This keeps quantizers for that."""

from torch import nn

from fxquant.plan.context import Context
from fxquant.prepared.store import Store
from fxquant.prepared.weights import Weight
from fxquant.spec.formats import ActivationFormat
from fxquant.spec.kernels import float_input_reason


def reserve(weight: Weight, store: Store, context: Context) -> None:
    tensor, groups = weight.tensor(), getattr(weight.owner, "groups", 1)
    precision = context.selection.precision(weight.path.rpartition(".")[0], weight.name)
    if tensor is None or precision is None:  # it has been pruned or parametrized since
        return
    groups = groups if isinstance(groups, int) else 1
    quantizer = store.provide_weight_quantizer(weight.name, weight.format, tensor.shape, groups)
    is_table = isinstance(weight.owner, nn.Embedding)  # which may be tied to a smoothed layer
    can_smooth = is_table or weight.format.dynamic_input or not weight.format.codes.block.spans_rows
    if can_smooth and context.rules.balances_channels:
        # Any other weight may be read with either axis for its input.
        quantizer.reserve_smoothing(tensor.shape[1] if is_table else max(tensor.shape))
    kind = "linear" if tensor.dim() == 2 else "conv2d"  # any other convolution is as that one
    if precision.dynamic_activations or float_input_reason(precision, context.target, kind):
        return
    ends = ["input", "output"]
    if weight.attribute == "in_proj_weight":  # attention's keys and values are inputs too
        ends += ["input1", "input2"]
    for end in ends:
        number_format = ActivationFormat.of(precision, context.target)
        store.provide_quantizer(f"{weight.name}.{end}", number_format)
