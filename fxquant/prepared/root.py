"""What makes the root of a prepared model a GraphModule, while it stays the user's model."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import Tensor, fx, nn

from fxquant.errors import ModelError
from fxquant.prepared import checkpoints, graph_view, toggles
from fxquant.prepared import registration as registration  # it installs its hook
from fxquant.prepared.parts import PARTS, Parts, own_parts, parts_of
from fxquant.prepared.region import Region
from fxquant.prepared.store import STORE
from fxquant.util.modes import is_facade
from fxquant.util.subclassing import Mixin, extend
from fxquant.util.torch_private import (
    CODE_ATTRIBUTE,
    GRAPH_ATTRIBUTE,
    LINES_ATTRIBUTE,
    ReplicatesAsModule,
    child_table,
    convert_tensors,
    is_loading_strictly,
    root_events,
)


def make_root(parts: Parts) -> None:
    model = parts.root
    extend(model, SequentialRoot if isinstance(model, nn.Sequential) else Root)
    child_table(model)[STORE] = parts.store
    # Graphs read the store for each op, and a plain attribute is found several times as fast.
    vars(model).update({STORE: parts.store, PARTS: parts})


class _GraphView(ReplicatesAsModule, fx.GraphModule):
    """Comes after the user's class, so their own names win."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return object.__new__(cls)

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name in ("graph", GRAPH_ATTRIBUTE):
                return graph_view.graph_of(_region(self))
            if name in ("code", CODE_ATTRIBUTE):
                return graph_view.code_of(_region(self))
            if name == LINES_ATTRIBUTE:
                return None
            if name == "meta":
                return vars(self).setdefault(name, {})
            raise

    def _users_own(self, name: str) -> Any:
        return vars(self)[name] if name in vars(self) else self.__getattr__(name)

    def _set_graph(self, value: object) -> None:
        if "graph" in vars(self) or not isinstance(value, fx.Graph):
            vars(self)["graph"] = value
        elif value is self.graph:  # as in `model.graph = some_pass(model.graph)`
            graph_view.refuse_edits(_region(self))
        else:
            graph_view.refuse()

    graph = property(lambda self: self._users_own("graph"), _set_graph)
    code = property(lambda self: self._users_own("code"), lambda self, v: vars(self).update(code=v))

    def recompile(self) -> Any:
        graph_view.refuse_edits(_region(self))

    def print_readable(self, print_output: bool = True, *args: Any, **kwargs: Any) -> str:
        """The code of each graph that the model runs in its present mode."""
        parts = []
        for path, region in parts_of(self, "print_readable").regions.items():
            if variant := next((v for v in region.variants if v.guards.fit_model()), None):
                code = variant.program.code.strip() if variant.program else "# stays Python"
                parts.append(f"# {path or type(self).__name__}\n{code}")
            elif region.refusal:
                parts.append(
                    f"# {path or type(self).__name__} stays Python: it {region.refusal.reason}"
                )
        text = "\n\n".join(parts)
        if print_output:
            print(text)
        return text

    def __str__(self) -> str:
        return f"{self!r}\n\n{_GraphView.print_readable(self, False)}"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        nn.Module.__init__(self)


def _region(root: nn.Module) -> Region:
    return parts_of(root, "graph").regions[""]


def _move_store(root: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    if (parts := own_parts(root)) is not None:
        convert_tensors(parts.store, convert)
        if parts.step.keeper is not None:
            parts.step.keeper.follow_move()


def _admit(root: nn.Module, state: dict[str, Any], prefix: str) -> None:
    (parts := parts_of(root, "load_state_dict")).follow_changes()
    checkpoints.admit(parts, state, prefix, is_loading_strictly())


class Root(root_events(_move_store, _admit), Mixin):  # type: ignore[misc]
    """The store is a registered submodule, but code that walks the children does not meet it."""

    _fxquant_after = (_GraphView,)

    def named_children(self: Any) -> Iterator[tuple[str, nn.Module]]:
        return ((name, child) for name, child in nn.Module.named_children(self) if name != STORE)

    def apply(self: Any, fn: Callable[[nn.Module], None]) -> nn.Module:
        child_table(self)[STORE].apply(fn)
        if (ours := toggles.for_torch_ao(fn)) is not None:
            ours(self)
        return super().apply(fn)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (parts := own_parts(self)) is not None:
            parts.follow_changes()
        return super().state_dict(*args, **kwargs)

    def __deepcopy__(self: Any, memo: dict[int, object]) -> Any:
        """So that an average has the model's tensors. Not if a layer's copy has led here."""
        parts = own_parts(self)
        if parts is not None and memo.keys().isdisjoint(map(id, (parts, *self.modules()))):
            parts.follow_changes()
        return super().__deepcopy__(memo)

    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_facade(self):
            return super().train(*args, **kwargs)
        args = args or (() if kwargs else (True,))
        mode = next(iter((*args, *kwargs.values())))
        parts = own_parts(self)  # a bare copy has none
        if parts is not None and parts.store.is_converted and mode:
            raise ModelError(
                "A converted model cannot train. Train the prepared one, and convert again."
            )
        super().train(*args, **kwargs)
        if parts is not None:
            parts.store.train(mode)
            if mode:
                parts.norm_modes.follow_switch()
            if parts.norm_modes.applied:
                parts.norm_modes.apply(True)
        return self


class SequentialRoot(Root):
    def _layers(self) -> nn.Sequential:
        return nn.Sequential(
            OrderedDict(item for item in child_table(self).items() if item[0] != STORE)
        )

    @contextlib.contextmanager
    def _without_store(self) -> Iterator[None]:
        """For the methods that number all the children anew."""
        store = child_table(self).pop(STORE, None)
        try:
            yield
        finally:
            child_table(self).update({} if store is None else {STORE: store})

    def __delitem__(self, index: int | slice) -> None:
        with self._without_store():
            super().__delitem__(index)

    def insert(self, index: int, module: nn.Module) -> Self:
        with self._without_store():
            return super().insert(index, module)

    def __len__(self) -> int:
        return sum(name != STORE for name in child_table(self))

    def __iter__(self) -> Iterator[nn.Module]:
        return (layer for name, layer in child_table(self).items() if name != STORE)

    def __getitem__(self, index: int | slice) -> nn.Module:
        return self._layers()[index] if isinstance(index, slice) else list(self)[index]
