"""The machine's lowest layer: it makes the graph's nodes, and refuses."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from torch import fx, nn

from fxquant.ir.facts import NodeFacts, Origin, set_facts
from fxquant.ir.guards import Question, Test
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.stored import keep_version_1_names
from fxquant.trace import primitives
from fxquant.trace.frame import Frame
from fxquant.trace.instructions import Instruction
from fxquant.trace.outside import Outside
from fxquant.trace.proxy import OuterTensor, Traced
from fxquant.util.authors import Author, author

_CONSTANTS = (primitives.Constant, primitives.Lookup)


class Untraceable(BaseException):
    """No ``except Exception``, in the forward or in a library, may swallow it."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.reason)
        self.refusal = refusal


class Recorder:
    def __init__(self, module: nn.Module, ask: Callable[[Question], bool]) -> None:
        self.graph, self.outside = fx.Graph(), Outside(module)
        self.frames: list[Frame] = []
        self.owner = ""  # the path of the module whose forward is running
        self.answers: dict[Question, bool] = {}
        self.failure: tuple[Exception, str | None] | None = None  # the last, with its source
        self._ask = ask

    def argument(self, value: Any) -> Any:
        """A value in the form that a node can hold."""
        raise NotImplementedError

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def user_frame(self) -> Frame | None:
        frames = (f for f in reversed(self.frames) if author(f.code.co_filename) is Author.USER)
        return next(frames, None)

    def source(self) -> str | None:
        frame = self.user_frame()
        return None if frame is None else f"{frame.code.co_filename}:{frame.step.line}"

    def refuse(self, code: RefusalCode, **details: object) -> NoReturn:
        raise Untraceable(Refusal.of(code, self.source(), **details))

    def unsupported(self, instruction: Instruction) -> NoReturn:
        name = instruction.name
        if name == "BEFORE_WITH":
            self.refuse(RefusalCode.WITH_BLOCK)
        if name.startswith("MATCH_"):
            self.refuse(RefusalCode.MATCHES)
        if name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self.refuse(RefusalCode.ASSIGNS_OUTER, name=instruction.value)
        if name == "DELETE_ATTR":
            self.refuse(RefusalCode.ASSIGNS_ATTRIBUTE, name=instruction.value)
        self.refuse(RefusalCode.UNKNOWN_INSTRUCTION, name=name)

    def note_failure(self, error: Exception) -> None:
        if self.failure is None or self.failure[0] is not error:
            self.failure = error, self.source()

    def ask(self, value: Traced, test: Test, classes: Any = None) -> bool:
        """The answer for this kind of call, which a guard then checks."""
        if value.node.op != "placeholder":
            question = "is an instance" if test == "is instance" else test
            self.refuse(RefusalCode.ASKS_OF_VALUE, question=question)
        return self.answer(Question(str(value.node.target), test, classes))

    def answer(self, question: Question) -> bool:
        if question not in self.answers:
            self.answers[question] = self._ask(question)
        return self.answers[question]

    def identity_of(self, outer: OuterTensor) -> int:
        self.outside.read(outer.read, "identity")
        return id(outer.tensor)

    def function(
        self,
        target: Callable[..., Any],
        args: tuple[Any, ...],
        value_type: ValueType,
        kwargs: dict[str, Any] | None = None,
    ) -> Traced:
        return self.record("call_function", target, args, kwargs or {}, value_type)

    def require(self, condition: Traced, expected: bool) -> None:
        arguments = condition, expected, self.source() or "a stock layer"
        self.function(primitives.require, arguments, ValueType.SOMETHING)

    def record(
        self,
        op: str,
        target: fx.node.Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        value_type: ValueType,
    ) -> Traced:
        can_raise = op != "get_attr" and not isinstance(target, _CONSTANTS)
        if can_raise and any(frame.step.is_in_try for frame in self.frames):
            self.refuse(RefusalCode.CATCHES)
        node = self.graph.create_node(op, target, self.argument(args), self.argument(kwargs))
        if _writes_to_constant(node):
            self.refuse(RefusalCode.WRITES_CONSTANT)
        frame = self.user_frame()
        position = None if frame is None else (frame.code.co_qualname, frame.step.first_copy)
        set_facts(node, NodeFacts(value_type, Origin(self.owner, position, self.source())))
        return Traced(self, node)

    def drop_unused_reads(self) -> None:
        """A forward may pass over many tensors, as ``next(self.parameters())`` does."""
        for node in reversed(self.graph.nodes):
            if not node.users and (node.op == "get_attr" or isinstance(node.target, _CONSTANTS)):
                self.graph.erase_node(node)


def _writes_to_constant(node: fx.Node) -> bool:
    """The later stages would not know which other reads see that write."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if not (name.endswith("_") or name in ("inplace", "setitem") or node.kwargs.get("inplace")):
        return False
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        if node.op != "call_method" and node.target not in (operator.getitem, getattr):
            break
    return isinstance(node.target, _CONSTANTS)


keep_version_1_names(globals())
