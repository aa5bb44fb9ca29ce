"""A Hugging Face decoder's cache, as the tensors that a file takes and gives."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxquant.errors import ExportError
from fxquant.util.values import leaves_in, map_leaves, objects_with_tensors

# The names that Optimum, ONNX Runtime's generator and Transformers.js expect.
PAST, PRESENT = "past_key_values", "present"
_FIELDS = {"key": "keys", "value": "values"}


class Hollow:
    """Makes a cache again, without its tensors."""

    def __init__(self, cache: object, tensors: Iterable[Tensor]) -> None:
        self.cache = copy.deepcopy(cache, {id(tensor): "hole" for tensor in tensors})

    def __call__(self) -> Any:
        return copy.deepcopy(self.cache)


@dataclass
class KeyValues:
    tensors: dict[str, Tensor]  # by names such as "0.key" or "0.decoder.key"
    hollow: Hollow

    @classmethod
    def of(cls, cache: Any) -> "KeyValues":
        places = list(_places(cache))
        tensors = {name: getattr(layer, field) for name, layer, field in places}
        return cls(tensors, Hollow(cache, tensors.values()))

    def as_cache(self) -> Any:
        for name, layer, field in _places(cache := self.hollow()):
            setattr(layer, field, self.tensors[name])
        return cache


def grows(name: str) -> bool:
    """The keys and values of an encoder's output stay as long as they are."""
    return ".encoder." not in name


def opened(arguments: Any) -> Any:
    """With each filled cache as ``KeyValues``."""
    filled = {id(each) for each in objects_with_tensors(arguments) if _is_cache(each)}
    return map_leaves(arguments, lambda x: KeyValues.of(x) if id(x) in filled else x, objects=False)


def call_with_cache(model: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The result has ``KeyValues`` too, even if the model only writes to the cache."""
    given = [each for each in (*args, *kwargs.values()) if isinstance(each, KeyValues)]
    if not given:
        return model(*args, **kwargs)
    caches = {id(each): each.as_cache() for each in given}
    value = model(
        *(caches.get(id(each), each) for each in args),
        **{name: caches.get(id(each), each) for name, each in kwargs.items()},
    )
    is_returned = any(map(_is_cache, leaves_in(value, objects=False)))
    return opened(value if is_returned else (value, *caches.values()))


def _is_cache(value: object) -> bool:
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(value, module.Cache)


def _places(cache: Any) -> Iterator[tuple[str, object, str]]:
    """Each tensor's name, and the layer and attribute that hold it."""
    module = sys.modules["transformers.cache_utils"]
    halves = {"": cache}
    if isinstance(cache, module.EncoderDecoderCache):
        halves = {".decoder": cache.self_attention_cache, ".encoder": cache.cross_attention_cache}
    for index in range(max(len(half.layers) for half in halves.values())):
        for role, half in halves.items():
            for layer in half.layers[index : index + 1]:
                # Other kinds count their tokens in Python, or hold more than keys and values.
                if type(layer) is not module.DynamicLayer:
                    raise ExportError(
                        f"Layer {index} of the cache is a {type(layer).__name__}, whose state a "
                        "file cannot hold. Fill a transformers.DynamicCache(), made without a "
                        "config, and pass that."
                    )
                if layer.keys is not None:
                    yield from ((f"{index}{role}.{n}", layer, f) for n, f in _FIELDS.items())
