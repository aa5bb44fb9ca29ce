"""The three kinds of pattern: fusions, rewrites and rules."""

import inspect
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

from torch import nn

from fxquant.errors import PatternError, suggest
from fxquant.match import template
from fxquant.match.equivalence import check_equivalent
from fxquant.normalize.spellings import kinds_of_layer
from fxquant.stored import Stored

Function = Callable[..., Any]
Behaviour = Literal["quantized", "passthrough", "fixed", "float"]


class Subgraph(Stored):
    """A pattern that is written as a function."""

    def __init__(self, function: Function, where: Function | None) -> None:
        self.parameters = template.parameters_of(function)
        self.templates = template.templates_of(function, self.parameters)
        self.function, self.where = function, where
        self.name, self.source = function.__name__, template.location(function)
        self.summary = (inspect.getdoc(function) or "").partition("\n")[0]
        self.asked = list(inspect.signature(where).parameters) if where else []
        names = [parameter.name for parameter in self.parameters]
        for name in set(self.asked) - set(names):
            template.fail(function, f"'where' asks for '{name}'. {suggest(name, names)}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name}>"

    def leaf_types(self) -> list[type[nn.Module]]:
        """The user's own layer classes that it captures: tracing must keep them whole."""
        return [c for p in self.parameters for c in p.classes if not kinds_of_layer(c)]

    def __deepcopy__(self, memo: dict[int, object]) -> "Subgraph":
        return self

    def _to_data(self) -> dict[str, Any]:
        # A saved model keeps its graphs. It needs patterns only to trace one more, and there
        # it does without those whose code cannot be stored.
        state = {**vars(self), "function": None}
        try:
            pickle.dumps(state)
        except (pickle.PicklingError, AttributeError):
            state.update(templates=[], parameters=[], where=None, replacement=None)
        return state


class Fusion(Subgraph):
    def __init__(self, function: Function, where: Function | None, if_supported: bool) -> None:
        super().__init__(function, where)
        self.if_supported = if_supported


class Rewrite(Subgraph):
    def __init__(self, function: Function, replacement: Function, where: Function | None) -> None:
        super().__init__(function, where)
        if not callable(replacement):
            template.fail(function, "the replacement must be a function.")
        self.replacement = replacement
        self.takes = _taken_by(replacement, self)
        if all(parameter.role == "tensor" for parameter in self.parameters):
            check_equivalent(self, {})


def _taken_by(replacement: Function, pattern: Subgraph) -> list[str] | None:
    """The parameters that a replacement names; None for a torch function, which takes tensors."""
    if (getattr(replacement, "__module__", None) or "torch").startswith("torch"):
        return None
    names = [parameter.name for parameter in pattern.parameters]
    for name in (takes := list(inspect.signature(replacement).parameters)):
        if name not in names:
            template.fail(
                pattern.function, f"the replacement takes '{name}'. {suggest(name, names)}"
            )
    return takes


@dataclass(frozen=True)
class Rule(Stored):
    subject: type[nn.Module] | Function
    behaviour: Behaviour
    weights: tuple[str, ...] = ()
    range: tuple[float, float] | None = None
    source: str = ""

    @property
    def name(self) -> str:
        return self.subject.__name__

    @property
    def summary(self) -> str:
        return f"Treat {self.name} as {self.behaviour}."


Pattern = Fusion | Rewrite | Rule


@overload
def fusion(function: Function, /) -> Fusion: ...
@overload
def fusion(
    *, where: Function | None = None, if_supported: bool = False
) -> Callable[[Function], Fusion]: ...
def fusion(
    function: Function | None = None,
    /,
    *,
    where: Function | None = None,
    if_supported: bool = False,
) -> Fusion | Callable[[Function], Fusion]:
    """Declare a subgraph that has quantizers around it, and none inside.

    Args:
        function: Plain torch code. Its annotations say what each parameter stands for: ``Tensor``
            an input, ``float`` a constant, and a module type a layer.
        where: Takes any of those parameters by name, and says whether a match counts.
        if_supported: Count a match only where the target runs it as one kernel.

    Raises:
        PatternError: An annotation is missing, or the function cannot be traced.

    Example:
        >>> import torch, fxquant
        >>> from torch import Tensor, nn
        >>> @fxquant.fusion
        ... def linear_tanh(x: Tensor, linear: nn.Linear) -> Tensor:
        ...     return linear(x).tanh()
        >>> model = nn.Sequential(nn.Linear(4, 2), nn.Tanh())
        >>> fxquant.inspect(model, patterns=[linear_tanh]).summary["fusions"]
        {'linear_tanh': 1}
    """
    if function is None:
        return lambda function: Fusion(function, where, if_supported)
    return Fusion(function, where, if_supported)


def rewrite(
    replacement: Function, *, where: Function | None = None
) -> Callable[[Function], Rewrite]:
    """Declare a subgraph to be replaced by one that computes the same.

    Args:
        replacement: A torch function, which gets the inputs, or a function of any of the
            pattern's parameters.
        where: Takes any of those parameters by name, and says whether a match counts.

    Raises:
        PatternError: The pattern is malformed, or the two differ on random inputs.

    Example:
        >>> import torch, fxquant
        >>> from torch import Tensor, nn
        >>> @fxquant.rewrite(torch.sigmoid)
        ... def logistic(x: Tensor) -> Tensor:
        ...     return 1 / (1 + torch.exp(-x))
        >>> logistic
        <rewrite logistic>
    """
    return lambda function: Rewrite(function, replacement, where)


def rule(
    subject: type[nn.Module] | Function,
    behaviour: Behaviour,
    *,
    weights: Sequence[str] = (),
    range: tuple[float, float] | None = None,
) -> Rule:
    """Declare how a module type or function of your own, which returns one tensor, is quantized.

    Args:
        subject: The type or the function. Tracing keeps it whole.
        behaviour: Whether its inputs and output are rounded, it keeps its input's scale, its
            output has a fixed range, or it stays in float.
        weights: For "quantized", the names of the parameters to round.
        range: For "fixed", the low and the high end.

    Raises:
        PatternError: These do not go together.

    Example:
        >>> import torch, fxquant
        >>> from torch import Tensor, nn
        >>> class Squash(nn.Module):
        ...     def forward(self, x):
        ...         return x / (1 + x.abs())
        >>> fxquant.rule(Squash, "fixed", range=(-1, 1)).summary
        'Treat Squash as fixed.'
    """
    caller = inspect.stack(0)[1]
    source = f"{caller.filename}:{caller.lineno}"
    is_layer = isinstance(subject, type) and issubclass(subject, nn.Module)
    valid = ("quantized", "passthrough", "fixed", "float")
    problem = None
    if not (is_layer or inspect.isfunction(subject)):
        problem = f"{subject!r} is neither a module type nor a Python function."
    elif behaviour not in valid:
        problem = f"unknown behaviour {behaviour!r}. {suggest(str(behaviour), valid)}"
    elif (behaviour == "fixed") != (range is not None):
        problem = "give range=(low, high) with the behaviour 'fixed', and only with it."
    elif range is not None and not (range[0] <= 0 <= range[1] and range[0] < range[1]):
        problem = f"the range {range} must be wider than a point and include zero."
    elif weights and not (is_layer and behaviour == "quantized"):
        problem = "only a module type with the behaviour 'quantized' has weights."
    if problem:
        raise PatternError(f"Rule ({source}): {problem}")
    names = (weights,) if isinstance(weights, str) else tuple(weights)
    return Rule(subject, behaviour, names, range, source)
