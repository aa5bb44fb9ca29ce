"""From a model and its data to a checked file, and a table of what came of it."""

import argparse
import contextlib
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn

from fxquant import deployment
from fxquant.cli.commands import write_page
from fxquant.cli.loading import keywords_of, load_model
from fxquant.cli.quantize import data, results
from fxquant.cli.quantize.reader import Samples, inputs_of, rejection, shapes_of
from fxquant.deployment import registry
from fxquant.deployment.call import swap_buffers
from fxquant.errors import CalibrationError, ExportError
from fxquant.match.registry import load_patterns
from fxquant.report import inspect
from fxquant.spec import targets
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.tuning.one_call import quantize
from fxquant.tuning.outcome import Outcome
from fxquant.util import warning_filters
from fxquant.util.copying import structural_copy
from fxquant.util.files import user_path
from fxquant.util.terminal import plain
from fxquant.util.values import Arguments, tensors_in

_ONE_IN, _MOST_HELD_OUT = 4, 32  # samples that only the finished file sees
_FLAGS = ("dynamic_batch", "dynamic_size", "integer_io", "channels_last", "test_vectors")


def run(options: argparse.Namespace) -> int:
    path, chosen = user_path(options.out), _export_options(options)
    target = targets.resolve(options.target or registry.target_for(path))
    config = Config.from_toml(options.config) if options.config else None
    patterns = [pattern for file in options.patterns for pattern in load_patterns(file)]
    _check_before_the_work(options, path, target, chosen)
    with _warnings_as_lines(), contextlib.redirect_stdout(sys.stderr):
        _say(f"Loading {options.model}")
        model = _model(options)
        samples = data.read(options, model, _say)
        count = max(1, min(len(samples.rows) // _ONE_IN, _MOST_HELD_OUT))
        held_out, fitted = samples.split(count)
        first = next(fitted.like_the_example())
        example, batches = first.kwargs or first.args, _batches(model, fitted, options.batch_size)
        _say(f"Quantizing for {target.name}")
        converted = quantize(
            model,
            [(batch.args, batch.kwargs) for batch in batches],
            lambda model, batch: model(*batch[0], **batch[1]),
            target=target,
            config=config,
            min_sqnr=options.min_sqnr,
            max_batches=len(batches),
            example_inputs=example,
            patterns=patterns,
        )
        outcome = Outcome.of(converted)
        if len(outcome.steps) > 1:
            for line in str(outcome).splitlines():
                _say(line)
        _say(f"Writing and checking {path}")
        deployed, written = _write(converted, path, example, chosen)
        _say("Measuring")
        found = results.measure(
            _with_state_of(converted, model), deployed, held_out, target, written
        )
        if options.html:
            report = inspect(model, example, target, outcome.config, patterns)
            write_page(report, [], options.html, outcome)
    Console(width=None if sys.stdout.isatty() else 240).print(found.table(path.name, outcome))
    # Where the file gives only classes, ``quantize`` has judged the scores that they go by.
    sqnr = outcome.sqnr if found.sqnr is None else found.sqnr
    if options.min_sqnr is None or (sqnr is not None and sqnr >= options.min_sqnr):
        return 0
    _say(f"{path} is written, but is below the goal of {options.min_sqnr:g} dB.")
    return 1


def _say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


@contextlib.contextmanager
def _warnings_as_lines() -> Iterator[None]:
    """Their place would be a line of the command's own code."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}")
        yield


def _export_options(options: argparse.Namespace) -> dict[str, Any]:
    chosen = {name: getattr(options, name) for name in (*_FLAGS, "input_names", "opset")}
    chosen |= {name: dict(getattr(options, name) or ()) for name in ("dynamic_axes", "metadata")}
    chosen["output_names"] = "auto" if options.output_names == ["auto"] else options.output_names
    return {name: value for name, value in chosen.items() if value}


def _check_before_the_work(
    options: argparse.Namespace, path: Path, target: Target, chosen: dict[str, Any]
) -> None:
    registry.checked_options(registry.for_file(path, target), chosen, path)
    read = [options.model, options.model.rpartition(":")[0], options.weights, options.data]
    read += [options.config, options.target, *options.patterns]
    taken = {user_path(each).resolve() for each in read if each}
    for flag, name in {"--out": options.out, "--html": options.html}.items():
        if name and (file := user_path(name).resolve()) in taken:
            raise ExportError(f"{flag} {name} would overwrite another file of this command's.")
        if name and (file.is_dir() or not file.parent.is_dir()):
            raise ExportError(
                f"{flag} {name} cannot be written. Name a file in a folder that exists."
            )
        taken.add(file)
    # A runtime that is missing should not show only after the calibration.
    x = torch.eye(4)
    with tempfile.TemporaryDirectory() as folder, warning_filters.ignored():
        layer = nn.Sequential(nn.Linear(4, 4))
        deployment.export(quantize(layer, [x], target=target), Path(folder, path.name), x)


def _model(options: argparse.Namespace) -> nn.Module:
    model = load_model(options.model, options.arg, options.weights, options.allow_pickle, True)
    source, _, name = options.model.lower().rpartition(":")
    keywords = keywords_of(options.arg)
    ways = {"torchvision": "weights=DEFAULT", "timm": "pretrained=true"}
    is_trained = (
        options.weights or keywords.get("weights") or keywords.get("pretrained", "." in name)
    )
    if source in ways and not is_trained:
        _say(f"Warning: its weights are random. Add --weights FILE, or --arg {ways[source]}.")
    return model.eval()


def _batches(model: nn.Module, samples: Samples, size: int) -> list[Arguments]:
    """Of the example's own size, if the model takes no other."""
    if error := rejection(model, next(samples.like_the_example())):
        shapes = shapes_of(samples.example)
        raise CalibrationError(
            f"The model rejects an input of {shapes} ({error}). Check --input, which gives the "
            "shapes that the model itself takes, and the values in --data."
        )
    batches = list(samples.batches(size))
    if error := rejection(model, batches[0]) or rejection(model, batches[-1]):
        _say(f"Calibrating at the batch size of --input, as others fail ({error}).")
        return list(samples.like_the_example())
    return batches


def _with_state_of(converted: nn.Module, model: nn.Module) -> nn.Module:
    """A copy of the float model that starts where the file does."""
    twin, state = structural_copy(model, clone=True), dict(converted.named_buffers())
    own = dict(twin.named_buffers())
    swap_buffers(twin, {path: state[path].clone() for path in own.keys() & state.keys()})
    return twin


def _write(
    converted: nn.Module, path: Path, example: Any, chosen: dict[str, Any]
) -> tuple[results.Deployed, list[Path]]:
    """What runs the file, and the files that it consists of."""

    def namesakes() -> dict[Path, int]:
        files = (file for file in path.parent.iterdir() if file.name.startswith(f"{path.stem}."))
        return {file: file.stat().st_ino for file in files if file.is_file()}

    earlier = namesakes()
    run, call = deployment.write(converted, path, example, "forward", chosen, {})
    written = [file for file, inode in namesakes().items() if earlier.get(file) != inode]
    if run is None:  # the file holds the model, which is lowered when it is loaded
        lowered = deployment.lower(converted, example)
        return lambda given: tensors_in(given.feed(lowered)), written
    state = list(call.state.values())

    def deployed(given: Arguments) -> Sequence[Tensor]:
        outputs = run([*inputs_of(given), *state])
        state[:] = outputs[len(outputs) - len(state) :]
        return outputs

    return deployed, written
