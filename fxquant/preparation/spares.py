"""Python code may call any layer, or use any weight, by itself. This keeps quantizers for that."""

from fxquant.plan.context import Context
from fxquant.prepared.store import Store
from fxquant.prepared.weights import Weight
from fxquant.spec.formats import ActivationFormat


def reserve(weight: Weight, store: Store, context: Context) -> None:
    tensor, groups = weight.tensor(), getattr(weight.owner, "groups", 1)
    precision = context.selection.precision(weight.path.rpartition(".")[0], weight.name)
    if tensor is None or precision is None:  # it has been pruned or parametrized since
        return
    groups = groups if isinstance(groups, int) else 1
    store.provide_weight_quantizer(weight.name, weight.format, tensor.shape, groups)
    if precision.activation_bits is None:
        return
    ends = ["input", "output"]
    if weight.attribute == "in_proj_weight":  # attention's keys and values are inputs too
        ends += ["input1", "input2"]
    for end in ends:
        number_format = ActivationFormat.of(precision, context.target)
        store.provide_quantizer(f"{weight.name}.{end}", number_format)
