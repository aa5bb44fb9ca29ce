"""What a model does on the example and on other inputs: all that a runtime is compared with."""

import dataclasses
import functools
import numbers
from collections.abc import Hashable, Sequence

import numpy
from torch import Tensor, nn

from fxquant.deployment import capture, interface
from fxquant.deployment.call import Call, Result
from fxquant.deployment.inputs import Inputs
from fxquant.deployment.key_values import Hollow
from fxquant.deployment.simulation import Simulation
from fxquant.deployment.state import Memory, State, Watch
from fxquant.errors import ExportError, FallbackWarning, ModelError
from fxquant.util.exceptions import also_a
from fxquant.util.values import leaves_in, objects_with_tensors, structure_of, tensors_in

# A model with more weights and rounded values than this gets fewer inputs.
_LARGE = 5e7
_STREAMED_CALLS = 5


def rejection(error: Exception) -> Exception:
    advice = "The model rejects example_inputs. Give what you would call it with."
    return also_a(error, ModelError, advice)


class Expectation:
    """Making one runs the example. ``complete`` runs the other inputs."""

    def __init__(self, model: nn.Module, example: Call) -> None:
        self.example, self.simulation = example, Simulation(model)
        try:
            self.first = self.simulation.first(example)
        except FallbackWarning as warning:
            raise ExportError(f"On these example inputs, {warning}") from None
        except Exception as error:  # noqa: BLE001 - it is raised, with one more class
            raise rejection(error) from None
        self.values = self.simulation.control.values  # how many a run rounds
        self.quantizers = list(self.simulation.control.called)  # that the example reaches
        self.is_large = self.values + self.simulation.weights > _LARGE
        self.results: list[tuple[Call, Result]] = [(example, self.first)]
        self.state = State()
        self.is_stateless = False  # until ``complete`` has shown it

    @functools.cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.simulation, self.example)

    @property
    def calls(self) -> list[tuple[Call, list[Tensor]]]:
        return [(call, result.outputs) for call, result in self.results]

    def complete(self) -> None:
        watch = Watch(self.simulation)
        for is_flat in [True] if self.is_large else [False, True, False]:
            self._add_drawn(self.example, is_flat)
            watch.note()
        self.state = watch.conclude(self.example, self.first)
        self.is_stateless = self.state == State()

    def _add_drawn(self, like: Call, is_flat: bool) -> None:
        """Failing that, an input with the example's integers, or one near the example."""
        makers = (
            lambda: self.inputs.drawn(like, is_flat),
            lambda: self.inputs.drawn(like, is_flat, only_floats=True),
            lambda: self.inputs.near(like),
        )
        for index, make in enumerate(makers):
            call = make()
            is_new = not all(map(Tensor.equal, call.tensors, like.tensors))
            if (is_new or not index) and (result := self.simulation.attempt(call)) is not None:
                self.results.append((call, result))
                return

    def follow_state(self, known: Sequence[str]) -> None:
        """Run the calls again as a lowered model will see them: each with the state it is given."""
        if known and self.state.memory is not Memory.ELSEWHERE:
            paths = tuple(dict.fromkeys((*known, *self.state.paths)))
            self.state = self.state._replace(memory=Memory.BUFFERS, paths=paths)
        if self.state.memory is Memory.NONE:
            return
        calls = [call for call, _ in self.results]
        if self.state.memory is Memory.BUFFERS:
            original = self.simulation.original
            state = {path: original.get_buffer(path).detach().clone() for path in self.state.paths}
            calls = [dataclasses.replace(call, state=state) for call in calls]
            calls = (calls * _STREAMED_CALLS)[:_STREAMED_CALLS]
        else:
            self.simulation.starts_afresh = True
        self.example, self.results = calls[0], [(calls[0], self.simulation.run(calls[0]))]
        for call in calls[1:]:
            call = call.after(self.results[-1][1].outputs)
            if (result := self.simulation.attempt(call)) is not None:
                self.results.append((call, result))

    def refuse_what_no_graph_holds(self, is_file: bool) -> None:
        capture.refuse_hidden_inputs(self.example)
        if not is_file:  # its caller would expect an empty cache to be filled
            capture.refuse_hidden_inputs(self.first.arguments)
        names = ", ".join(self.state.paths[:3])
        if self.state.memory is Memory.ELSEWHERE:
            place = f"in {names}" if names else "such as a list, a global or Python's generator"
            raise ExportError(
                f"The model's outputs depend on state that changes from call to call, {place}, "
                "and a graph would hold only its present value. Take the state as an argument and "
                "return the new one; or lower the model for the target 'x86', which keeps Python."
            )
        first, *others = (self._python_values(result) for _, result in self.results)
        for other in others:
            if changed := [pair for pair in (*first, *other) if (pair in first) != (pair in other)]:
                raise capture.number_in_output(changed[0][1])

    def _python_values(self, result: Result) -> set[tuple[int, str, Hashable]]:
        opens = self.example.opens_objects
        left_out = set() if opens else set(map(id, objects_with_tensors(result.value)))
        return {
            (index, type(leaf).__name__, None if id(leaf) in left_out else structure_of(leaf))
            for index, leaf in enumerate(leaves_in(result.value, opens))
            if not isinstance(leaf, Tensor | nn.Module | Hollow)
        }

    def lost_quantizers(self) -> list[str]:
        """Code may take another path when it is captured, for which the model has no graph."""
        last = self.example.captures[-1:]
        return [name for each in last for name in self.quantizers if name not in each.quantizers]

    def left_out(self) -> list[str]:
        """The classes of the data that the model returns and a file does not."""
        value = self.first.value
        kinds = numbers.Number, numpy.ndarray
        data = [leaf for leaf in leaves_in(value, objects=False) if isinstance(leaf, kinds)]
        return sorted({type(each).__name__ for each in (*objects_with_tensors(value), *data)})

    def written_arguments(self) -> list[str]:
        names = interface.input_names(self.simulation.original, self.example)
        written = {
            name: None
            for call, result in self.results
            for name, before, after in zip(
                names,
                call.tensors,
                tensors_in((result.arguments.args, result.arguments.kwargs)),
                strict=False,
            )
            if before.shape == after.shape and not before.isclose(after, 0, 0, True).all()
        }
        return list(written)
