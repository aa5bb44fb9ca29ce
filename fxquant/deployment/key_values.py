"""A Hugging Face decoder's cache, as the tensors that a file takes and gives."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from torch import Tensor

from fxquant.errors import ExportError
from fxquant.util.values import leaves_in, map_leaves, objects_with_tensors, tensors_in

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

    def write_to(self, cache: Any) -> Any:
        """Make the caller's cache what the model would have left, and return it."""
        new = self.as_cache()
        for role, half in _halves(cache).items():
            vars(half).update(vars(_halves(new)[role]))
        halves = {name: value for name, value in vars(cache).items() if is_cache(value)}
        vars(cache).update(vars(new) | halves)
        return cache


class WithCaches(tuple[Any, ...]):
    """What a model has returned, and after it the caches that it has only written to."""


def grows(name: str) -> bool:
    """The keys and values of an encoder's output stay as long as they are."""
    return ".encoder." not in name


def opened(arguments: Any) -> Any:
    """With each cache as ``KeyValues``, apart from an empty one of a kind that no file holds."""

    def opens(leaf: Any) -> bool:
        return is_cache(leaf) and (_is_dynamic(leaf) or bool(objects_with_tensors(leaf)))

    return map_leaves(arguments, lambda x: KeyValues.of(x) if opens(x) else x, objects=False)


def closed(value: Any, caches: list[Any]) -> Any:
    """A result of ``call_with_cache`` as the model gives it, with the caller's caches updated."""
    remaining = iter(caches)

    def close(item: Any) -> Any:
        if isinstance(item, KeyValues):
            cache = next(remaining, None)
            return item.as_cache() if cache is None else item.write_to(cache)
        if isinstance(item, MutableMapping):
            for key in list(item):
                item[key] = close(item[key])
        elif isinstance(item, list | tuple) and not hasattr(item, "_fields"):
            return type(item)(map(close, item))
        elif isinstance(item, tuple):
            return type(item)(*map(close, item))
        elif is_dataclass(item):
            for field in fields(item):
                object.__setattr__(item, field.name, close(getattr(item, field.name)))
        return item

    return close(value)[0] if isinstance(value, WithCaches) else close(value)


def caches_in(args: Any, kwargs: dict[str, Any]) -> list[KeyValues]:
    return [each for each in (*args, *kwargs.values()) if isinstance(each, KeyValues)]


def of_encoder(args: Any, kwargs: dict[str, Any]) -> list[int]:
    """The indices of the tensors whose second axis may span an encoder's output, surest first."""
    names = ["encoder_outputs", "encoder_hidden_states", "encoder_attention_mask"]
    # Where the decoder's arguments have a prefix, those without one are the encoder's.
    if any(name.startswith("decoder_input") for name in kwargs):
        names += ["input_ids", "inputs_embeds"]
        if any(kwargs.get(name) is not None for name in names):
            names.append("attention_mask")
    owned = [("", tensor) for tensor in tensors_in(args)]
    owned += [(name, tensor) for name, value in kwargs.items() for tensor in tensors_in(value)]
    return [
        i for name in names for i, (own, t) in enumerate(owned) if own == name and t.dim() in (2, 3)
    ]


def call_with_cache(model: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The result has ``KeyValues`` too, even if the model only writes to the cache."""
    if not (given := caches_in(args, kwargs)):
        return model(*args, **kwargs)
    caches = {id(each): each.as_cache() for each in given}
    value = model(
        *(caches.get(id(each), each) for each in args),
        **{name: caches.get(id(each), each) for name, each in kwargs.items()},
    )
    is_returned = any(map(is_cache, leaves_in(value, objects=False)))
    return opened(value if is_returned else WithCaches((value, *caches.values())))


def is_cache(value: object) -> bool:
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(value, module.Cache)


def _halves(cache: Any) -> dict[str, Any]:
    if isinstance(cache, sys.modules["transformers.cache_utils"].EncoderDecoderCache):
        return {".decoder": cache.self_attention_cache, ".encoder": cache.cross_attention_cache}
    return {"": cache}


def _is_dynamic(cache: Any) -> bool:
    layers = (layer for half in _halves(cache).values() for layer in half.layers)
    return {*map(type, layers)} <= {sys.modules["transformers.cache_utils"].DynamicLayer}


def _places(cache: Any) -> Iterator[tuple[str, object, str]]:
    """Each tensor's name, and the layer and attribute that hold it."""
    module, halves = sys.modules["transformers.cache_utils"], _halves(cache)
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
