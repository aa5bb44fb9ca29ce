"""Adds our state to the folder that a Hugging Face model's ``save_pretrained`` writes."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxquant.errors import CheckpointError, MissingExtraError, first_line
from fxquant.preparation.recipes import recipe_of
from fxquant.prepared.parts import Parts, own_parts
from fxquant.prepared.store import STORE
from fxquant.stored import FORMAT_VERSION, check_version
from fxquant.util import files
from fxquant.util.files import FilePath
from fxquant.util.subclassing import Mixin

FILE = "fxquant.safetensors"
_RECIPE, _MODEL = "recipe/", "model/"  # before the keys of the two kinds of tensors


class Saved(NamedTuple):
    recipe: dict[str, Any]
    converted: dict[str, Tensor]  # the whole state_dict; empty for a prepared model
    attention: str | None  # the implementation, which Transformers leaves out of its config


class Pretrained(Mixin):
    """For a root that has ``save_pretrained``."""

    def save_pretrained(self: Any, save_directory: FilePath, *args: Any, **kwargs: Any) -> Any:
        parts, result = own_parts(self), None
        if parts is None or not parts.store.is_converted:
            result = super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        else:  # no file of float weights, so that Transformers cannot take it for a float model
            self.config.architectures = [type(self).__name__]
            self.config.dtype = self.dtype
            self.config.save_pretrained(save_directory)
            if self.can_generate():
                self.generation_config.save_pretrained(save_directory)
        if parts is not None and kwargs.get("is_main_process", True):
            write(parts, save_directory)
        return result


class Adapters(Mixin):
    """For a PEFT model, whose checkpoints hold the adapters alone."""

    def load_adapter(self: Any, model_id: FilePath, *args: Any, **kwargs: Any) -> Any:
        result = super().load_adapter(model_id, *args, **kwargs)  # type: ignore[misc]
        parts = own_parts(self)
        if parts is not None and not parts.store.is_converted and Path(model_id, FILE).is_file():
            load_state(self, read(model_id).recipe["state"], strict=False)
        return result


def mixins_for(model: nn.Module) -> list[type[Mixin]]:
    cls = type(model)
    homes = {base.__module__.partition(".")[0] for base in cls.__mro__}
    if not hasattr(cls, "save_pretrained") or homes.isdisjoint(("transformers", "peft")):
        return []
    return [Pretrained, Adapters] if "peft" in homes else [Pretrained]


def load_state(prepared: nn.Module, state: dict[str, Tensor], strict: bool = True) -> None:
    """``state`` is the store's. It is for the weights that the model has now."""
    own = {key: t for key, t in prepared.state_dict().items() if not key.startswith(f"{STORE}.")}
    prepared.load_state_dict(own | {f"{STORE}.{key}": t for key, t in state.items()}, strict)


def write(parts: Parts, folder: FilePath) -> None:
    parts.follow_changes()
    is_converted = parts.store.is_converted
    recipe: dict[str, Any] = dict(parts.recipe if is_converted else recipe_of(parts))
    state = recipe.pop("state")
    own = state if is_converted else parts.store.state_dict()  # with any roundings
    tensors = {_RECIPE + key: tensor for key, tensor in own.items()}
    if is_converted:
        tensors |= {_MODEL + key: tensor for key, tensor in parts.root.state_dict().items()}
    firsts: dict[object, str] = {}
    owners = {
        key: firsts.setdefault((t.data_ptr(), t.shape, t.stride(), t.dtype), key)
        for key, t in tensors.items()
    }
    description = {
        "format": FORMAT_VERSION,
        "recipe": recipe,
        "tied": {key: owner for key, owner in owners.items() if key != owner},
        "attention": getattr(getattr(parts.root, "config", None), "_attn_implementation", None),
    }
    unique = {key: tensors[key].cpu().contiguous().clone() for key in firsts.values()}
    with files.staged(Path(folder, FILE)) as place:
        _safetensors().torch.save_file(unique, place, {STORE: json.dumps(description)})


def read(folder: FilePath) -> Saved:
    path, safetensors = files.user_path(folder) / FILE, _safetensors()
    if not path.is_file():
        raise CheckpointError(
            f"{folder} has no {FILE}. Name a local folder that save_pretrained() of a prepared or "
            "converted model has written."
        )
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads(file.metadata()[STORE])
            check_version(description["format"], str(path))
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - no dict
        tensors |= {key: tensors[owner] for key, owner in description["tied"].items()}
        state, converted = (
            {key.removeprefix(kind): t for key, t in tensors.items() if key.startswith(kind)}
            for kind in (_RECIPE, _MODEL)
        )
        return Saved(description["recipe"] | {"state": state}, converted, description["attention"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged ({first_line(error)}). Save it again.") from error


def _safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise MissingExtraError.of("transformers", "A pretrained folder", error) from error
    return safetensors
