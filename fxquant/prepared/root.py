"""What makes the root of a prepared model a GraphModule, while it stays the user's model."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch import Tensor, fx, nn

from fxquant.errors import ModelError
from fxquant.prepared import checkpoints, toggles
from fxquant.prepared.program import Program
from fxquant.prepared.store import STORE, Store
from fxquant.trace import primitives
from fxquant.util.subclassing import Mixin, extend


def store_of(model: Any, caller: str) -> Store:
    """The store of a prepared model, also inside a wrapper such as DDP or ``torch.compile``."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    store = next((m._modules[STORE] for m in modules if isinstance(m, Root)), None)
    if not isinstance(store, Store):
        raise ModelError(
            f"{caller}() needs a prepared model, but got a {type(model).__name__} that is not one. "
            "Pass it what fxquant.auto_prepare(model) returns."
        )
    return store


def root_of(store: Store) -> Any:
    return store.regions[""].module


def make_root(model: nn.Module, store: Store) -> None:
    extend(model, SequentialRoot if isinstance(model, nn.Sequential) else Root, _GraphView)
    model._modules[STORE] = store


class _GraphView(fx.GraphModule):
    """Comes after the user's class, so their own names win."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return object.__new__(cls)

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            if name in ("graph", "_graph"):
                return _current_program(self).graph
            if name in ("code", "_code"):
                return _current_program(self).code
            if name == "meta":
                return vars(self).setdefault(name, {})
            raise

    def _users_own(self, name: str) -> Any:
        return vars(self)[name] if name in vars(self) else self.__getattr__(name)

    graph = property(
        lambda self: self._users_own("graph"), lambda self, v: vars(self).update(graph=v)
    )
    code = property(lambda self: self._users_own("code"), lambda self, v: vars(self).update(code=v))

    def recompile(self) -> Any:
        _current_program(self).compile()

    def print_readable(self, print_output: bool = True, *args: Any, **kwargs: Any) -> str:
        """The code of each graph that the model runs in its present mode."""
        parts = []
        for path, region in store_of(self, "print_readable").regions.items():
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

    _replicate_for_data_parallel = nn.Module._replicate_for_data_parallel


def _current_program(root: nn.Module) -> Program:
    region = store_of(root, "graph").regions[""]
    variant = region.usual_variant()
    if variant is not None and variant.program is not None:
        return variant.program
    graph = fx.Graph()  # one call of the Python forward
    arguments = [graph.placeholder(name) for name in region.signature.names]
    forward = graph.create_node("get_attr", "forward")
    graph.output(graph.call_function(primitives.call, (forward, *arguments)))
    return Program(graph)


class Root(Mixin):
    """The store is a registered submodule, but code that walks the children does not meet it."""

    _modules: dict[str, Any]

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        children = nn.Module.named_children(self)  # type: ignore[arg-type]
        return ((name, child) for name, child in children if name != STORE)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self._modules[STORE]._apply(fn)
        return super()._apply(fn, *args, **kwargs)  # type: ignore[misc]

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._modules[STORE].apply(toggles.in_our_terms(fn))
        return super().apply(fn)  # type: ignore[misc]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        checkpoints.admit(self, state, prefix)  # type: ignore[arg-type]
        super()._load_from_state_dict(state, prefix, *args)  # type: ignore[misc]

    def train(self, mode: bool = True) -> Self:
        store = self._modules[STORE]
        if store is not None and store.is_converted and mode:
            raise ModelError(
                "A converted model cannot train. Train the prepared one, and convert again."
            )
        super().train(mode)  # type: ignore[misc]
        if store is not None:  # a bare copy has none
            store.train(mode)
            if store.switches.norms_frozen:
                store.set_norm_modes()
        return self


class SequentialRoot(Root):
    def _layers(self) -> nn.Sequential:
        return nn.Sequential(
            OrderedDict(item for item in self._modules.items() if item[0] != STORE)
        )

    def __len__(self) -> int:
        return len(self._modules) - 1

    def __iter__(self) -> Iterator[nn.Module]:
        return (layer for name, layer in self._modules.items() if name != STORE)

    def __getitem__(self, index: int | slice) -> nn.Module:
        return self._layers()[index] if isinstance(index, slice) else list(self)[index]
