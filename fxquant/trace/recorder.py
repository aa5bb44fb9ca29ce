"""The machine's lowest layer: it makes the graph's nodes, and refuses."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

from torch import fx, nn

from fxquant.ir import blocks
from fxquant.ir.facts import NodeFacts, Origin, facts, set_facts
from fxquant.ir.guards import Question, Test
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.ir.value_type import ValueType
from fxquant.stored import keep_version_1_names
from fxquant.trace import primitives
from fxquant.trace.frame import Frame
from fxquant.trace.instructions import Instruction
from fxquant.trace.leaves import is_python_by_design
from fxquant.trace.lessons import Lessons, Restart
from fxquant.trace.outside import Outside
from fxquant.trace.proxy import OuterTensor, Traced
from fxquant.util.authors import Author, author

Scope = tuple[int, ...]  # the arms that a run has entered, if it gets here
_CONSTANTS = (primitives.Constant, primitives.Lookup)
_NEVER_RAISE = tuple(t for t in (*blocks.MARKERS, *blocks.PLUMBING) if t is not blocks.begin_if)
_VALUE_READS = ("item", "tolist", "numpy")
_METADATA = {
    *("size", "shape", "dim", "ndim", "ndimension", "numel", "nelement", "len", "stride"),
    *("dtype", "device", "type", "layout", "requires_grad", "is_contiguous", "is_cuda"),
    *("is_sparse", "is_nested", "is_quantized", "is_floating_point", "is_complex"),
    *("is", "is_not", "isinstance", "hasattr", "callable"),
}


class Untraceable(BaseException):
    """No ``except Exception``, in the forward or in a library, may swallow it."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.reason)
        self.refusal = refusal


class Recorder:
    def __init__(
        self, module: nn.Module, ask: Callable[[Question], bool], lessons: Lessons | None
    ) -> None:
        """Without ``lessons``, whatever only a run can decide is refused."""
        self.graph, self.outside = fx.Graph(), Outside(module)
        self.frames: list[Frame] = []
        self.owner = ""  # the path of the module whose forward is running
        self.answers: dict[Question, bool] = {}
        self.failure: tuple[Exception, str | None] | None = None  # the last, with its source
        self.lessons, self._may_defer = lessons or Lessons(), lessons is not None
        self.scope: Scope = ()
        self.depth = 0  # of the blocks that are open
        self.is_watching = True
        self.watchers: list[Callable[[], None]] = []  # called before each op that can raise
        self.from_values: set[fx.Node] = set()  # as opposed to sizes, types and flags
        self._advanced: dict[int, tuple[object, Scope]] = {}  # the iterators that arms have used
        self._ask = ask

    @property
    def defers(self) -> bool:
        """Whether something may be left to run time here."""
        return self._may_defer and not any(is_python_by_design(f.code) for f in self.frames)

    def is_visible(self, scope: Scope) -> bool:
        return self.scope[: len(scope)] == scope

    def note_advance(self, iterator: object) -> None:
        if self.scope or self._advanced:
            if not self.is_visible(self._advanced.get(id(iterator), (None, ()))[1]):
                self.refuse(RefusalCode.ARMS_DIFFER)
            self._advanced[id(iterator)] = iterator, self.scope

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
        if name.startswith("MATCH_"):
            self.refuse(RefusalCode.MATCHES)
        if name == "DELETE_GLOBAL":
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

    def builtin(
        self, function: Callable[..., Any], value_type: ValueType, /, *args: Any, **kwargs: Any
    ) -> Traced:
        return self.function(primitives.Builtin(function), args, value_type, kwargs)

    def is_in_try(self) -> bool:
        catchers = (f.steps[i + 1] for f in self.frames for i in f.step.catchers)
        return any(step.name != "WITH_EXCEPT_START" for step in catchers)

    def require(self, condition: Traced | bool, expected: bool) -> None:
        if self.is_in_try():  # it raises another exception than the forward would
            self.refuse(RefusalCode.CATCHES)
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
        is_safe = op == "get_attr" or isinstance(target, _CONSTANTS) or target in _NEVER_RAISE
        if self.is_watching and not is_safe:
            self._before_op()
        node = self.graph.create_node(op, target, self.argument(args), self.argument(kwargs))
        if _writes_to_constant(node):
            self.refuse(RefusalCode.WRITES_CONSTANT)
        frame = self.user_frame()
        position = None if frame is None else (frame.code.co_qualname, frame.step.first_copy)
        set_facts(node, NodeFacts(value_type, Origin(self.owner, position, self.source())))
        self.note_values(node)
        return Traced(self, node, self.scope)

    def _before_op(self) -> None:
        """Each handler around it must be in the graph."""
        for frame in self.frames:
            for index in frame.step.catchers:
                if index not in frame.protected:
                    if not self.defers or (frame.code, index) in self.lessons.handlers:
                        self.refuse(RefusalCode.CATCHES)
                    self.lessons.handlers.add((frame.code, index))
                    raise Restart
        for watch in self.watchers:
            watch()

    def note_values(self, node: fx.Node) -> None:
        name = node.args[1] if node.target is getattr else _name_of(node)
        is_tensor = facts(node).value_type in (ValueType.TENSOR, ValueType.TENSORS)
        is_derived = name in _VALUE_READS or not self.from_values.isdisjoint(node.all_input_nodes)
        ends_count = any(map(_counts, node.all_input_nodes))  # which is a test of identity
        if is_tensor or (is_derived and (ends_count or name not in _METADATA)):
            self.from_values.add(node)

    def last_node(self) -> fx.Node:
        return next(iter(reversed(self.graph.nodes)))

    def erase_after(self, node: fx.Node) -> None:
        while (last := self.last_node()) is not node:
            self.graph.erase_node(last)

    def has_effects_after(self, first: fx.Node) -> bool:
        """Whether a later node calls a layer or Python code, or writes to something."""
        for node in itertools.takewhile(lambda n: n is not first, reversed(self.graph.nodes)):
            target = node.target
            name = target if isinstance(target, str) else getattr(target, "__name__", "")
            is_call = node.op == "call_module" or isinstance(target, primitives.Whole)
            is_write = target in (primitives.inplace, primitives.assign) or name.endswith("_")
            if is_call or is_write or getattr(target, "is_setter", False):
                return True
        return False

    def drop_unused(self) -> None:
        """A forward may pass over many tensors, and most variables end with their arm."""
        pending, used = [node for node in self.graph.nodes if not _is_idle(node)], set[fx.Node]()
        while pending:
            if (node := pending.pop()) not in used:
                used.add(node)
                pending += (*node.all_input_nodes, *blocks.carried_back(node))
        for node in reversed(self.graph.nodes):
            if node not in used:
                self.graph.erase_node(node)


def _is_idle(node: fx.Node) -> bool:
    if isinstance(node.target, primitives.Builtin):  # it may only gather values for a carry
        return node.target.function in (tuple, list, dict) and type(node.args[0]) is not fx.Node
    is_read = node.op == "get_attr" or isinstance(node.target, _CONSTANTS)
    return is_read or blocks.is_one_of(node, blocks.PLUMBING)


def _name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _writes_to_constant(node: fx.Node) -> bool:
    """The later stages would not know which other reads see that write."""
    name = _name_of(node)
    if isinstance(node.target, primitives.Builtin) or node.target is blocks.merge:
        return False
    if not (name.endswith("_") or name in ("inplace", "setitem") or node.kwargs.get("inplace")):
        return False
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        if node.op != "call_method" and node.target not in (operator.getitem, getattr):
            break
    return isinstance(node.target, _CONSTANTS)


keep_version_1_names(globals())


def _counts(node: fx.Node) -> bool:
    """Whether it is an iterator over a range."""
    functions = [getattr(each.target, "function", None) for each in (node, *node.all_input_nodes)]
    return functions == [iter, range]
