"""Plants a fault in a real back end, measures what it does, and asks the check about it."""

import copy
import enum
import functools
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

import fxquant
from fxquant.backends.onnx import OnnxRuntime
from fxquant.backends.reference import Reference, builder
from fxquant.backends.reference.interpreter import Interpreter
from fxquant.backends.x86 import X86
from fxquant.deployment.protocol import Runner
from fxquant.util.values import tensors_in
from mutation import onnx_faults, runtime_faults
from mutation.models import CASES, Inputs

FAULTS = {  # by the target whose back end they go in
    "onnxruntime": [*onnx_faults.FAULTS, *runtime_faults.IN_RUNNER, *runtime_faults.IN_SIZES],
    "reference": [*runtime_faults.IN_FORMAT],
    "x86": [*runtime_faults.IN_KERNELS],
}
_HELD_OUT = 64  # samples, on which a fault's effect is measured


class Outcome(enum.Enum):
    NO_PLACE = "the model has no place for it, or the result does not run"
    CAUGHT = "larger than the quantization's own effect, and caught"
    MISSED = "larger, and missed"
    SMALL_CAUGHT = "smaller, and caught"
    SMALL_PASSED = "smaller, and passed"


class Subject:
    """A converted model. Making one exports or lowers it without a fault, which must pass."""

    def __init__(self, name: str, target: str, bits: int, seed: int = 0) -> None:
        torch.manual_seed(seed)
        case, self.target, self.seed = CASES[name], target, seed
        model, data = case.build(), [case.draw(32) for _ in range(2)]
        with torch.no_grad():
            model(*data[0])  # fits the BatchNorms
        config = fxquant.Config(activation_bits=bits)
        prepared = fxquant.auto_prepare(model.eval(), data[0], target=target, config=config)
        with warnings.catch_warnings(action="ignore", category=fxquant.AccuracyWarning):
            fxquant.calibrate(prepared, data, lambda net, batch: net(*batch))
        self.converted, self.example = fxquant.convert(prepared), case.draw(case.batch)
        self.batches = [case.draw(case.batch) for _ in range(max(_HELD_OUT // case.batch // 4, 4))]
        self.other_sizes = [case.draw(size) for size in (1, 3, 2 * case.batch)]
        self.float_model = model
        backend = {"onnxruntime": OnnxRuntime, "reference": Reference, "x86": X86}[target]
        self.backend, self.method = backend, "write" if backend is OnnxRuntime else "compile"
        self.real, self.artefact = getattr(backend, self.method), None
        if not self._passes(self._keep, self.example):
            raise AssertionError(f"A false alarm on {name} for {target} at {bits} bits")

    def _keep(self, backend: fxquant.Backend, job: fxquant.BackendJob, *path: Path) -> Any:
        """The faults go into copies of what the back end has really made."""
        result = self.real(backend, job, *path)
        if path:
            self.artefact = onnx.load(path[0])
        else:
            self.artefact = result if isinstance(result, nn.Module) else builder.build(job)
        return result

    def _passes(self, method: Callable[..., Any], example: Inputs, frees: bool = True) -> bool:
        with (
            mock.patch.object(self.backend, self.method, lambda *args: method(*args)),
            mock.patch.object(self.backend, "kernels", lambda *_: []),
            mock.patch("fxquant.deployment.warn_if_ruined"),  # to save time
            tempfile.TemporaryDirectory() as folder,
            warnings.catch_warnings(action="ignore"),
        ):
            try:
                if self.method == "write":
                    path = Path(folder, "model.onnx")
                    fxquant.export(self.converted, path, example, dynamic_batch=frees)
                else:
                    fxquant.lower(self.converted, example)
            except fxquant.ExportError:
                return False
        return True

    def _deployed(self, fault: str | None) -> Any:
        """A new runner or module, since some faults have a memory."""
        artefact, dice = copy.deepcopy(self.artefact), random.Random(f"{fault} {self.seed}")
        if self.target == "x86":
            artefact = self.real(X86(), mock.Mock(model=self.converted))
            runtime_faults.IN_KERNELS.get(fault or "", lambda *_: None)(artefact, dice)
            return artefact
        if self.target == "reference":
            runtime_faults.IN_FORMAT.get(fault or "", lambda *_: None)(*artefact, dice)
            return Interpreter(*artefact).run
        if fault in onnx_faults.FAULTS:
            onnx_faults.FAULTS[fault](onnx_faults.Editor(artefact, dice))
        run = _session(artefact)
        if fault in runtime_faults.IN_SIZES:
            return runtime_faults.IN_SIZES[fault](run, len(self.example[0]))
        return runtime_faults.IN_RUNNER.get(fault or "", lambda run: run)(run)

    @torch.no_grad()
    def _outputs(self, deployed: Any, batches: Sequence[Inputs]) -> list[Tensor]:
        is_module = isinstance(deployed, nn.Module)
        results = [tensors_in(deployed(*x) if is_module else deployed(x)) for x in batches]
        return [torch.cat([y.flatten() for y in each]) for each in zip(*results, strict=True)]

    @functools.cache  # noqa: B019 - subjects last as long as the sweep
    def _baseline(self, is_resized: bool) -> tuple[list[Tensor], list[float]]:
        """The correct runtime's outputs, and how far quantization has moved each."""
        batches = self.other_sizes if is_resized else self.batches
        exact, simulated = (self._outputs(m, batches) for m in (self.float_model, self.converted))
        return self._outputs(self._deployed(None), batches), list(map(_distance, exact, simulated))

    def plant(self, fault: str, is_example_poor: bool = False) -> Outcome:
        is_resized = fault in runtime_faults.IN_SIZES
        correct, quantization = self._baseline(is_resized)
        example = tuple(_poor(self.example)) if is_example_poor else self.example
        try:
            self._outputs(deployed := self._deployed(fault), [example])  # as the check does first
            faulty = self._outputs(deployed, self.other_sizes if is_resized else self.batches)
        except Exception:  # noqa: BLE001 - runtimes' errors share no other base
            return Outcome.NO_PLACE
        effects = list(map(_distance, correct, faulty))
        if not any(effects):
            return Outcome.NO_PLACE

        def method(backend: fxquant.Backend, job: fxquant.BackendJob, *path: Path) -> Any:
            if is_resized:  # the check learns of the free axes from the capture
                job.capture([{0: "batch"}] * len(job.inputs))
            if path:
                path[0].touch()
            return self._deployed(fault)

        is_caught = not self._passes(method, example, frees=is_resized)
        if any(effect > own for effect, own in zip(effects, quantization, strict=True)):
            return Outcome.CAUGHT if is_caught else Outcome.MISSED
        return Outcome.SMALL_CAUGHT if is_caught else Outcome.SMALL_PASSED


def _poor(example: Inputs) -> Iterator[Tensor]:
    """As dummy inputs are made: zeros, and masks that hide nothing."""
    for x in example:
        is_mask = not x.is_floating_point() and x.max() <= 1
        yield torch.ones_like(x) if is_mask else torch.zeros_like(x)


def _distance(first: Tensor, second: Tensor) -> float:
    if first.shape != second.shape:
        return torch.inf
    if not first.is_floating_point():
        return first.ne(second).sum().item()
    return (first - second).norm().nan_to_num(torch.inf).item()


def _session(model: onnx.ModelProto) -> Runner:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [each.name for each in session.get_inputs()]

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return [torch.from_numpy(y) for y in session.run(None, feed)]

    return run
