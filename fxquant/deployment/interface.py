"""The names of a file's inputs and outputs, and which of their axes are free."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fxquant.deployment import key_values
from fxquant.deployment.call import Call
from fxquant.deployment.key_values import KeyValues
from fxquant.errors import ExportError, suggest
from fxquant.trace.signature import Signature
from fxquant.util.values import paths_to, tensors_in

Axes = dict[int, str]
_IMAGE_AXES = ("depth", "height", "width")
_ENCODER_LENGTH = "encoder_sequence_length"


class GuessedName(str):
    """One that the user has not chosen. Two axes that have it may still differ in size."""


def input_names(model: nn.Module, example: Call, given: object = None) -> list[str]:
    """``given`` replaces the names of the first arguments' tensors. A cache keeps its own."""
    parameters = Signature(model.forward).names
    named = {
        parameters[i] if i < len(parameters) else f"input{i}": v for i, v in enumerate(example.args)
    }
    names: list[str] = []
    fixed: dict[int, str] = {}
    for name, value in (named | example.kwargs).items():
        if isinstance(value, KeyValues):
            keys = (f"{key_values.PAST}.{key}" for key in value.tensors)
            fixed.update(enumerate(keys, len(names) + len(fixed)))
        elif isinstance(value, Tensor):
            names.append(name)
        else:
            names += [f"{name}_{i}" for i in range(len(tensors_in(value)))]
    names = _merged(_renamed(names, given, "input"), fixed)
    return names + [f"state.{path}" for path in example.state]


def output_names(value: Any, example: Call, given: object = None) -> list[str]:
    """``value`` is what the model returned. ``given`` is a list of names, or "auto"."""
    paths: list[tuple[object, ...]] = []
    fixed: dict[int, str] = {}
    for path, found in paths_to(value, (Tensor, KeyValues)):
        if isinstance(found, KeyValues):
            keys = (f"{key_values.PRESENT}.{key}" for key in found.tensors)
            fixed.update(enumerate(keys, len(paths) + len(fixed)))
        else:
            paths.append(path)
    names = default_output_names(len(paths))
    if isinstance(given, str) and given == "auto":
        has_word = [any(isinstance(part, str) for part in path) for path in paths]
        names = [_joined(p) if own else n for p, own, n in zip(paths, has_word, names, strict=True)]
    else:
        names = _renamed(list(map(GuessedName, names)), given, "output")
    return _merged(names, fixed) + [f"next_state.{path}" for path in example.state]


def default_output_names(count: int) -> list[str]:
    return [f"output_{index}" for index in range(count)] if count > 1 else ["output"] * count


def refuse_namesakes(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ExportError(
                f"{count} of the file's inputs and outputs would be named {name!r}. Give each its "
                "own name in input_names and output_names."
            )


def _joined(path: tuple[object, ...]) -> str:
    return ("" if isinstance(path[0], str) else "output_") + ".".join(map(str, path))


def _renamed(names: list[str], given: object, role: str) -> list[str]:
    if given is None:
        return names
    if not isinstance(given, list | tuple) or not all(isinstance(n, str) and n for n in given):
        auto = ', or "auto"' if role == "output" else ""
        raise ExportError(f"{role}_names is {given!r}. Give a list of names{auto}.")
    if len(given) > len(names):
        raise ExportError(
            f"{role}_names has {len(given)} names, and the file only {len(names)} to replace: "
            f"{', '.join(names)}. Give one for each tensor; a cache and state have their own."
        )
    return [*given, *names[len(given) :]]


def _merged(names: list[str], fixed: dict[int, str]) -> list[str]:
    rest = iter(names)
    return [fixed.get(index) or next(rest) for index in range(len(names) + len(fixed))]


def free_axes(model: nn.Module, example: Call, options: Mapping[str, Any]) -> list[Axes]:
    """For each input, by ``dynamic_batch``, ``dynamic_size`` and ``dynamic_axes``."""
    tensors, own = example.tensors, input_names(model, example)
    axes: list[Axes] = [{} for _ in tensors]
    count = len(tensors) - len(example.state)
    of_encoder = key_values.of_encoder(example.args, example.kwargs)
    is_decoder = any(name.startswith((f"{key_values.PAST}.", "decoder_input")) for name in own)
    for index, tensor in enumerate(tensors[:count]):
        if options.get("dynamic_batch") and tensor.dim():
            is_usual = len(tensor) == next(len(each) for each in tensors if each.dim())
            axes[index][0] = "batch" if is_usual else GuessedName("batch")
        if options.get("dynamic_size") and index in of_encoder:
            if tensor.shape[1] == tensors[of_encoder[0]].shape[1]:  # a mask of sound is longer
                axes[index][1] = _ENCODER_LENGTH
        elif options.get("dynamic_size"):
            axes[index] |= _sizes_of(tensor, own[index], is_decoder)
    for index, path in enumerate(example.state, count):
        axes[index] |= example.state_axes.get(path, {})
    names = input_names(model, example, options.get("input_names"))
    for key, wanted in _checked_axes(options.get("dynamic_axes")).items():
        found = [i for i, name in enumerate(names) if f"{name}.".startswith(f"{key}.")]
        found = [names.index(key)] if key in names else found
        found = found or [i for i, name in enumerate(own) if name == key]
        # torch.onnx.export has them listed too. Here their axes follow from the inputs'.
        if not found and key not in (options.get("output_names") or ()):
            raise ExportError(f"dynamic_axes: no input is named {key!r}. {suggest(key, names)}")
        for index in found:
            axes[index] |= _named_axes(wanted, tensors[index], names[index], key)
            if key == key_values.PAST and not key_values.grows(names[index]):
                axes[index].pop(2, None)  # it has the length of the encoder's output
    _refuse_unequal_namesakes(axes, tensors, names)
    return axes


def _sizes_of(tensor: Tensor, name: str, is_decoder: bool) -> Axes:
    if name.startswith(f"{key_values.PAST}."):
        return {2: "past_sequence_length" if key_values.grows(name) else _ENCODER_LENGTH}
    if tensor.dim() == 3 and (name.endswith("inputs_embeds") or name == "encoder_hidden_states"):
        return {1: GuessedName("length")}
    if is_decoder and name in ("input_features", "pixel_values"):  # its encoder fixes their sizes
        return {}
    if tensor.is_floating_point() and 3 <= tensor.dim() <= 5:
        names = ["length"] if tensor.dim() == 3 else _IMAGE_AXES[5 - tensor.dim() :]
        return dict(enumerate(map(GuessedName, names), 2))
    is_ids = tensor.dim() == 2 and not tensor.is_floating_point()
    return {1: GuessedName("length")} if is_ids else {}


def _checked_axes(given: object) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(key, str) and isinstance(axes, Mapping | list | tuple)
        for key, axes in given.items()
    ):
        raise ExportError(
            f"dynamic_axes is {given!r}. Give a dict by input name, such as "
            "{'frames': {0: 'batch', 1: 'time'}}."
        )
    return given


def _named_axes(wanted: Any, tensor: Tensor, name: str, key: str) -> Axes:
    axes: Axes = {}
    for axis in wanted:
        if type(axis) is not int or not -tensor.dim() <= axis < tensor.dim():
            raise ExportError(
                f"dynamic_axes: {name!r} has no axis {axis!r}. Its shape is {tuple(tensor.shape)}."
            )
        label = wanted[axis] if isinstance(wanted, Mapping) else f"{key}_{axis % tensor.dim()}"
        if not (isinstance(label, str) and label):
            raise ExportError(
                f"dynamic_axes: axis {axis} of {name!r} is named {label!r}. Give a word, such as "
                "'batch'."
            )
        axes[axis % tensor.dim()] = label
    return axes


def _refuse_unequal_namesakes(axes: list[Axes], tensors: list[Tensor], names: list[str]) -> None:
    first: dict[str, tuple[int, str]] = {}
    for free, tensor, name in zip(axes, tensors, names, strict=True):
        for axis, label in free.items():
            if isinstance(label, GuessedName):
                continue
            size, owner = first.setdefault(label, (tensor.shape[axis], name))
            if size != tensor.shape[axis]:
                raise ExportError(
                    f"dynamic_axes: {label!r} is {size} in {owner!r} and {tensor.shape[axis]} in "
                    f"{name!r}. Axes of one name have one size: give these two different names."
                )
