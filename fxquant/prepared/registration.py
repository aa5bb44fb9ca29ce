"""Sees a prepared model, or a part of one, become a child of another module.

Torch has one such hook for the whole process. It changes nothing about any other module.
"""

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from fxquant.errors import FallbackWarning, warn
from fxquant.prepared import distributed
from fxquant.prepared.detaching import float_copy
from fxquant.prepared.parts import own_parts
from fxquant.prepared.store import STORE
from fxquant.util.authors import bystander
from fxquant.util.modes import is_facade
from fxquant.util.torch_private import child_table


@bystander
def _see_child(parent: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
    if not isinstance(child, nn.Module):
        return None
    if isinstance(parent, DistributedDataParallel) and name == "module":
        distributed.enter_ddp(parent, child)
    earlier = child_table(parent).get(name)
    if not isinstance(earlier, nn.Module) or STORE not in vars(earlier):
        return None
    if own_parts(earlier) is None:
        # A deep copy of a layer drags a copy of its whole model along.
        is_foreign = vars(child).get(STORE) not in (None, vars(earlier)[STORE])
        return float_copy(child) if is_foreign and own_parts(child) is None else None
    if not any(map(own_parts, child.modules())) and is_facade(parent):
        warn(
            FallbackWarning(
                f"{type(parent).__name__} has replaced its prepared model by a float one, so what "
                "it trains and saves is not quantized. Prepare the model that its trainer builds; "
                "for Ultralytics, pass trainer=fxquant.integrations.ultralytics.qat_trainer(model)."
            )
        )
    return None


register_module_module_registration_hook(_see_child)  # type: ignore[arg-type]
