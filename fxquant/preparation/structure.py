"""The layers that a model had when it was planned, and what edits have made of them since."""

import contextlib
import gc
from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain, repeat
from operator import attrgetter, itemgetter
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxquant.ir.facts import call_facts
from fxquant.ir.reads import has_hooks
from fxquant.normalize.constants import fetch
from fxquant.prepared.detaching import float_copy
from fxquant.prepared.region import Region
from fxquant.prepared.store import STORE, Store
from fxquant.stored import Stored
from fxquant.trace.attributes import join
from fxquant.util.interrupts import undone_by
from fxquant.util.ownership import Owned
from fxquant.util.torch_private import (
    CHILDREN,
    PARAMETERS,
    WRAPPED_CHILDREN,
    buffer_table,
    child_table,
    hook_tables,
    parameter_table,
    rebuilt_by,
)


class Structure(Owned, Stored):
    def __init__(self, root: nn.Module, regions: Iterable[Region]) -> None:
        self.root, self.modules = root, modules_of(root)
        self.shapes = {path: _matrices(module) for path, module in self.modules.items()}
        self.norms = dict(_folded_norms(regions))  # by the name of the layer before each
        self.hooked = [module for module in self.modules.values() if has_hooks(module)]
        self._glance: _Glance | None = None

    def _to_data(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_glance"}

    def _from_data(self, data: dict[str, Any]) -> None:
        vars(self).update(data, _glance=None)

    def is_edited(self, regions: Iterable[Region]) -> bool:
        """Whether a layer with weights or statistics has come, gone, moved or changed its shape.

        Any other change needs no new quantizers: the guards see it, and a graph is built for it.
        """
        glance = self._glance
        if glance is not None and glance.root is self.root and glance.is_as_before():
            return False
        if any(map(chosen_forward, regions)) or self._has_other_layers():
            return True
        self._glance = _Glance(self.root)
        return False

    def _has_other_layers(self) -> bool:
        now = {_unwrapped(path): module for path, module in modules_of(self.root).items()}
        before = {_unwrapped(path): path for path in self.modules}
        for place, path in before.items():
            module = self.modules[path]
            is_layer = self.shapes[path] or "running_mean" in buffer_table(module)
            if is_layer and now.get(place) is not module:
                return True
        # A weight that is only missing has been flattened by a trainer that shards it.
        return any(
            not _matrices(module).items() <= self.shapes.get(before.get(place, "."), {}).items()
            for place, module in now.items()
        )

    @contextlib.contextmanager
    def without_later_hooks(self) -> Iterator[None]:
        """They may be a profiler's, for one call. A plan is for the model that stays."""
        modules = set(modules_of(self.root).values()) - set(self.hooked)
        tables = [(t, name, t[name]) for m in modules if has_hooks(m) for t, name in hook_tables(m)]

        def restore() -> None:
            for table, name, hooks in tables:
                table[name] = hooks

        with undone_by(restore):
            for table, name, hooks in tables:
                table[name] = OrderedDict((k, h) for k, h in hooks.items() if rebuilt_by(h))
            yield

    def new_paths(self, modules: Mapping[str, nn.Module]) -> dict[str, str | None]:
        """Where each module is among ``modules``; or else the new one that has taken its place."""
        now = {id(module): path for path, module in modules.items()}
        known = set(map(id, self.modules.values()))
        paths: dict[str, str | None] = {}
        for path, module in self.modules.items():  # parents come first
            parent, _, name = path.rpartition(".")
            paths[path] = now.get(id(module))
            if paths[path] is None and (home := paths.get(parent)) is not None:
                place = join(home, name)
                paths[path] = place if id(modules.get(place, module)) not in known else None
        return paths


class _Glance:
    """Tells in microseconds that no module, parameter or forward has been replaced."""

    def __init__(self, root: nn.Module) -> None:
        self.root, self.attributes = (
            root,
            [vars(m) for m in modules_of(root).values() if not _is_scripted(m)],
        )
        self.seen = self._look()

    def is_as_before(self) -> bool:
        return self._look() == self.seen

    def _look(self) -> tuple[list[Any], ...]:
        children = map(itemgetter(CHILDREN), self.attributes)
        tables = list(filter(None, map(itemgetter(PARAMETERS), self.attributes)))
        parameters = chain.from_iterable(map(dict.values, tables))
        return (
            list(chain.from_iterable(map(dict.items, filter(None, children)))),
            list(map(dict.get, self.attributes, repeat("forward"))),
            list(chain.from_iterable(tables)),
            list(map(attrgetter("shape"), (p for p in parameters if p is not None))),
        )


def modules_of(root: nn.Module) -> dict[str, nn.Module]:
    """By path, without ours."""
    stores = {module for module in child_table(root).values() if isinstance(module, Store)}
    return dict(root.named_modules(memo=stores))  # type: ignore[arg-type]


def chosen_forward(region: Region) -> MethodType | None:
    """Another method of the module, if that has been put in the region's place."""
    forward = vars(region.module).get("forward")
    if not isinstance(forward, MethodType) or forward.__self__ is not region.module:
        return None
    methods = (value for cls in type(region.module).__mro__ for value in vars(cls).values())
    return forward if any(method is forward.__func__ for method in methods) else None


def own_new_layers(parent: nn.Module, known: Container[int]) -> None:
    """A new layer that another model has too is copied, so that the other one stays as it is."""
    children = {} if _is_scripted(parent) else child_table(parent)
    for name, child in list(children.items()):
        if child is None or name == STORE:
            continue
        is_new = not any(id(module) in known for module in child.modules())
        has_weights = is_new and any(map(_matrices, child.modules()))
        if has_weights and (STORE in vars(child) or _has_other_parent(child, children)):
            children[name] = float_copy(child)
        else:
            own_new_layers(child, known)


def _has_other_parent(module: nn.Module, siblings: dict[str, Any]) -> bool:
    tables = [t for t in gc.get_referrers(module) if isinstance(t, dict) and t is not siblings]
    holders = (vars(h) if isinstance(h, nn.Module) else h for h in gc.get_referrers(*tables))
    return any(
        type(holder) is dict and any(holder.get(CHILDREN) is table for table in tables)
        for holder in holders
    )


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def _matrices(module: nn.Module) -> dict[str, tuple[int, ...]]:
    tensors = parameter_table(module).items()
    return {name: tuple(p.shape) for name, p in tensors if isinstance(p, Tensor) and p.dim() > 1}


def _unwrapped(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPED_CHILDREN)


def _folded_norms(regions: Iterable[Region]) -> Iterable[tuple[str, nn.Module]]:
    for region in regions:
        for variant in region.variants:
            for node in variant.program.graph.nodes if variant.program else ():
                norm = node.kwargs.get("norm") if str(node.target).startswith(STORE) else None
                if isinstance(norm, fx.Node) and norm.op == "get_attr":
                    yield call_facts(node).name, fetch(region.module, str(norm.target))
