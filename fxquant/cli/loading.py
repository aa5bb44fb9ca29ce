"""Builds the model that the command line names."""

import ast
import importlib
import importlib.util
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fxquant.errors import Error, ModelError, first_line, suggest
from fxquant.util.files import user_path
from fxquant.util.torch_private import COMPILED_CHILD

_FORMS = "torchvision:NAME, timm:NAME, hf:NAME, package.module:attr or file.py:attr"
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")


def load_model(
    spec: str,
    arguments: Sequence[str],
    weights: str | None,
    allow_pickle: bool,
    is_pretrained: bool = False,
) -> nn.Module:
    """With ``is_pretrained``, a name that stands for certain weights brings them along."""
    keywords = keywords_of(arguments)
    source, _, name = spec.rpartition(":")
    hubs = _HUBS | _PRETRAINED if is_pretrained and not weights else _HUBS
    try:
        if user_path(spec).is_file() and not spec.endswith(".py"):
            model = _unpickled(spec, allow_pickle)
        elif source.lower() in _HUBS:
            model = hubs[source.lower()](name, keywords)
        elif source and name:
            model = _from_code(source, name, keywords)
        else:
            hint = f"Add the class: {spec}:Net." if spec.endswith(".py") else f"Write {_FORMS}."
            raise ModelError(f"'{spec}' names no model. {hint}")
    except Error:
        raise
    except Exception as error:
        advice = (
            "Pass constructor arguments as --arg KEY=VALUE." if isinstance(error, TypeError) else ""
        )
        raise ModelError(
            f"{spec} cannot be built: {first_line(error)}. {advice}".strip()
        ) from error
    if not isinstance(model, nn.Module):
        raise ModelError(
            f"{spec} gives a {type(model).__name__}, not a module. Name the model's class, and "
            "pass a state_dict as --weights."
        )
    if weights:
        _load_weights(model, weights)
    return model


def keywords_of(arguments: Sequence[str]) -> dict[str, Any]:
    return dict(map(_keyword, arguments))


def _keyword(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip().isidentifier():
        raise ModelError(f"--arg '{text}' is not KEY=VALUE. Write, for one, --arg num_classes=10.")
    words = {"true": True, "false": False, "none": None, "null": None}
    try:
        return key.strip(), words[value.lower()] if value.lower() in words else ast.literal_eval(
            value
        )
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return key.strip(), value


def package(name: str) -> ModuleType:
    if importlib.util.find_spec(name) is None:
        wanted = f"'fxquant[{name}]'" if name == "transformers" else name  # for its least version
        raise ModelError(f"The package {name} is not installed. Run pip install {wanted}.")
    return importlib.import_module(name)


def _from_torchvision(name: str, keywords: dict[str, Any]) -> nn.Module:
    models = package("torchvision").models
    if name.lower() not in models.list_models():
        raise ModelError(
            f"torchvision has no model '{name}'. {suggest(name, models.list_models())}"
        )
    builder = models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        keywords.setdefault("weights_backbone", None)  # or it would download them
    return builder(**keywords)


def _from_timm(name: str, keywords: dict[str, Any]) -> nn.Module:
    timm = package("timm")
    if not timm.is_model(name):
        raise ModelError(f"timm has no model '{name}'. {suggest(name, timm.list_models())}")
    return timm.create_model(name, **keywords)


def _from_hub(name: str, keywords: dict[str, Any], has_weights: bool = False) -> nn.Module:
    """A report needs only the architecture, for which the config is enough."""
    transformers = package("transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **keywords)
    config.use_cache = False
    cls = getattr(transformers, (config.architectures or [""])[0], None)
    if has_weights:
        loader = cls or transformers.AutoModel
        return loader.from_pretrained(name, config=config, dtype=torch.float32)
    return cls(config) if cls else transformers.AutoModel.from_config(config)


_HUBS: dict[str, Callable[[str, dict[str, Any]], nn.Module]] = {
    "torchvision": _from_torchvision,
    "timm": _from_timm,
    "hf": _from_hub,
}
_PRETRAINED: dict[str, Callable[[str, dict[str, Any]], nn.Module]] = {
    "timm": lambda name, keywords: _from_timm(name, {"pretrained": "." in name} | keywords),
    "hf": lambda name, keywords: _from_hub(name, keywords, has_weights=True),
}


def _from_code(source: str, attribute: str, keywords: dict[str, Any]) -> Any:
    found: Any = (
        _import_file(user_path(source)) if source.endswith(".py") else _import_module(source)
    )
    for part in attribute.split("."):
        if not hasattr(found, part):
            names = [name for name, value in vars(found).items() if callable(value)]
            raise ModelError(f"{source} has no '{part}'. {suggest(part, names)}")
        found = getattr(found, part)
    if isinstance(found, nn.Module) and keywords:
        raise ModelError(
            f"{attribute} is already built, so it takes no --arg. Name its class instead."
        )
    return found(**keywords) if callable(found) and not isinstance(found, nn.Module) else found


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        siblings = [str(file) for file in path.parent.glob("*.py")]
        raise ModelError(
            f"There is no file {path}. {suggest(str(path), siblings) if siblings else ''}".strip()
        )
    sys.path.insert(0, str(path.parent.resolve()))  # for what it imports from beside it
    name = path.stem if path.stem not in sys.modules else f"_inspected_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ModelError(
            f"There is no module or model source '{name}'. {suggest(name, _HUBS)}"
        ) from error


def _unpickled(path: str, is_allowed: bool) -> Any:
    if not is_allowed:
        raise ModelError(
            f"{path} would be loaded as a pickle, which runs code. If you trust it, add "
            "--allow-pickle. If it is a state_dict, name the model and pass it as --weights."
        )
    sys.path.append(os.getcwd())
    return torch.load(user_path(path), map_location="cpu", weights_only=False)


def _load_weights(model: nn.Module, path: str) -> None:
    try:
        if path.endswith(".safetensors"):
            package("safetensors")
            state = importlib.import_module("safetensors.torch").load_file(user_path(path))
        else:
            state = torch.load(user_path(path), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} is not a plain state_dict. Save model.state_dict() and pass that."
        ) from error
    except Error:
        raise
    except Exception as error:
        raise ModelError(f"--weights {path} cannot be read: {first_line(error)}") from error
    if not isinstance(state, Mapping):
        raise ModelError(
            f"{path} holds a {type(state).__name__}. Save model.state_dict() and pass that."
        )
    state = next(
        (state[key] for key in _WRAPPER_KEYS if isinstance(state.get(key), Mapping)), state
    )
    if odd := [key for key in state if not isinstance(key, str)]:
        raise ModelError(
            f"{path} has a key of type {type(odd[0]).__name__}, so it is no state_dict. Save "
            "model.state_dict() and pass that."
        )
    for prefix in ("module.", f"{COMPILED_CHILD}.", "model."):
        if all(key.startswith(prefix) for key in state) and not hasattr(model, prefix[:-1]):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    try:
        model.load_state_dict({k: v for k, v in state.items() if not k.startswith("fxquant.")})
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:340]
        raise ModelError(
            f"{path} does not fit the model. {detail} Check the model and its --arg values."
        ) from error
