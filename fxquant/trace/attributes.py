"""What a forward sees when it reads or writes its module's attributes while being traced."""

from collections import deque
from typing import Any

from torch import Tensor, nn

from fxquant.ir.facts import facts
from fxquant.ir.guards import attribute_snapshot, holds_tensor, snapshot
from fxquant.ir.reasons import RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.trace import bytecode, primitives
from fxquant.trace.proxy import Traced, type_of
from fxquant.trace.recorder import Recorder
from fxquant.util import torch_private
from fxquant.util.torch_private import buffer_table, forward_pre_hooks, parameter_table

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"} | {"forward", "__dict__"}
_MUTABLE = (list, dict, set, deque)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


class Attributes:
    """Tensors become ``get_attr`` nodes. Other values are used as they are, and guarded."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.read: dict[tuple[str, str], object] = {}  # snapshots, by module path and name
        self._containers: dict[tuple[str, str], tuple[Any, list[int]]] = {}
        self._assigned: dict[tuple[str, str], Traced] = {}
        self._python_ran = False
        self._python_may_assign: set[str] = set()

    def note_python_call(self, module: nn.Module) -> None:
        """Code that the trace did not run may have changed what is read from here on."""
        self._python_ran = True
        for inner in module.modules():
            self._python_may_assign |= bytecode.assigned_attributes(inner)

    def get(self, module: nn.Module, path: str, name: str, value: Any) -> Any:
        """Called with each value found in the module's own tables, or in its class's body."""
        key = (path, name)
        if name in _MODULE_INTERNALS or isinstance(value, nn.Module):
            return value
        if key in self._assigned:
            return self._assigned[key]
        if isinstance(value, Tensor):
            return self._tensor(module, path, name, value)
        if self._python_ran and self._may_have_changed(module, name, value):
            self._recorder.refuse(RefusalCode.READS_CHANGED, name=name)
        self.read.setdefault(key, snapshot(value))
        if isinstance(value, (*_MUTABLE, tuple)) and key not in self._containers:
            view = self._with_proxies(value, join(path, name))
            self._containers[key] = (view, _identities(view))
        return self._containers[key][0] if key in self._containers else value

    def missing(self, module: nn.Module, path: str, name: str) -> None:
        if not name.startswith("__"):
            if self._python_ran and self._may_have_changed(module, name, None):
                self._recorder.refuse(RefusalCode.READS_CHANGED, name=name)
            self.read.setdefault((path, name), attribute_snapshot(module, name))

    def set(self, module: nn.Module, path: str, name: str, value: Any) -> None:
        is_tensor = type(value) is Traced and type_of(value) is ValueType.TENSOR
        if not is_tensor or (path, name) in self.read or name in parameter_table(module):
            self._recorder.refuse(RefusalCode.KEEPS_STATE, name=name)
        self._recorder.function(primitives.assign, (module, name, value), ValueType.SOMETHING)
        self._assigned[path, name] = value

    def check_containers(self, since: int) -> None:
        """Refuse if a list or dict that was first read after the mark has been changed."""
        for (_, name), (view, identities) in list(self._containers.items())[since:]:
            if _identities(view) != identities:
                self._recorder.refuse(RefusalCode.KEEPS_STATE, name=name)

    def mark(self) -> int:
        return len(self._containers)

    def _tensor(self, module: nn.Module, path: str, name: str, value: Tensor) -> Traced:
        if any(
            torch_private.rebuilt_by(hook) == name for hook in forward_pre_hooks(module).values()
        ):
            return self._recorder.function(
                primitives.hooked_weight, (module, name), ValueType.TENSOR
            )
        is_registered = name in parameter_table(module) or name in buffer_table(module)
        proxy = self._recorder.attribute(join(path, name), value)
        return proxy if is_registered else Traced(self._recorder, proxy._node)

    def _may_have_changed(self, module: nn.Module, name: str, value: object) -> bool:
        if name in self._python_may_assign:
            return name != "training"
        return isinstance(value, _MUTABLE) and (not value or holds_tensor(value))

    def _with_proxies(self, value: Any, path: str) -> Any:
        if not holds_tensor(value):
            return value
        if type(value) not in (list, tuple, dict):
            self._recorder.refuse(RefusalCode.READS_CONTAINER, kind=type(value).__name__)
        return self._items(value, self._recorder.attribute(path, None))

    def _items(self, value: Any, proxy: Traced) -> Any:
        if isinstance(value, Tensor):
            facts(proxy._node).value_type = ValueType.TENSOR
            return proxy
        if type(value) is dict:
            return {key: self._items(item, proxy[key]) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._items(item, proxy[i]) for i, item in enumerate(value))
        return value


def _identities(value: object) -> list[int]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, (*_MUTABLE, tuple)):
        return [len(value), *(identity for item in value for identity in _identities(item))]
    return [id(value)]
