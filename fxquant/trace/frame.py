"""Runs one function's bytecode. Whatever touches a value is left to a ``Machine``.

An instruction that has no method here is refused.
"""

import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NoReturn, Protocol

from fxquant.ir.reasons import RefusalCode
from fxquant.trace.instructions import Instruction, instructions
from fxquant.trace.iterators import OpenIterator
from fxquant.trace.paths import always_raises
from fxquant.trace.proxy import RunTimeText, Traced

NULL: Any = object()  # an unbound local, or the empty slot beside a callable
LOST: Any = object()  # a variable that no graph can carry out of the arms which have set it
_CONVERSIONS = {1: str, 2: repr, 3: ascii}


class Machine(Protocol):
    """Python's operations on values, which may be proxies or belong to the outside."""

    frames: list["Frame"]

    def refuse(self, code: RefusalCode, **details: object) -> NoReturn: ...
    def unsupported(self, instruction: Instruction) -> NoReturn: ...
    def note_failure(self, error: Exception) -> None: ...
    def attempt(self, operation: str, /, *operands: Any, **keywords: Any) -> Any: ...
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...
    def load_global(self, function: FunctionType, name: str) -> Any: ...
    def store_global(self, function: FunctionType, name: str, value: Any) -> None: ...
    def load_cell(self, cell: CellType, name: str) -> Any: ...
    def store_cell(self, cell: CellType, name: str, value: Any) -> None: ...
    def import_module(self, function: FunctionType, name: str, names: Any, level: int) -> Any: ...
    def get_attribute(self, owner: Any, name: str) -> Any: ...
    def set_attribute(self, owner: Any, name: str, value: Any) -> None: ...
    def set_item(self, container: Any, key: Any, value: Any) -> None: ...
    def condition(self, value: Any, surviving: Callable[[], bool | None] = ...) -> Any: ...
    def as_bool(self, value: Any, negated: bool = False) -> Any: ...
    def iterate_any(self, value: Any) -> Any: ...
    def extend(self, target: list[Any], values: Any) -> None: ...
    def unpack(self, value: Any, length: int) -> list[Any]: ...
    def unpack_around(self, value: Any, before: int, after: int) -> list[Any]: ...
    def text(self, value: Any, conversion: Callable[[Any], str] | None, spec: Any) -> Any: ...
    def context_method(self, manager: Any, name: str) -> Any: ...
    def branch(self, frame: "Frame", condition: Any, if_true: Any, if_false: Any) -> None: ...
    def loop_over(self, frame: "Frame", iterator: OpenIterator, leave: Any) -> None: ...
    def guards_ops(self, frame: "Frame", handler: int) -> bool: ...
    def protect(self, frame: "Frame", handler: int) -> None: ...
    def throw(self, error: Any) -> NoReturn: ...


class Frame:
    def __init__(
        self, machine: Machine, function: FunctionType, values: list[Any], cells: list[CellType]
    ) -> None:
        """``values`` are the arguments, in the order of the code's variables."""
        self.machine, self.function, self.code = machine, function, function.__code__
        count = len({*self.code.co_varnames, *self.code.co_cellvars})
        self.locals = [*values, *[NULL] * (count - len(values)), *cells]
        self.steps, self.next = instructions(self.code), 0
        self.step = self.steps[0]
        self.stack: list[Any] = []
        self.keywords: tuple[str, ...] = ()
        self.handled: BaseException | None = None
        self.resumes_at: int | None = None  # of a generator that has more to give
        self.sink: list[Any] | None = None  # takes what it yields, so that it need not stop
        self.stops: list[Callable[[int], bool]] = []  # where the arms that it is in end
        self.protected: set[int] = set()  # the handlers that the graph has at this point

    def run(self) -> Any:
        """Until it returns or yields."""
        self.machine.frames.append(self)
        try:
            self.advance()
            return self.stack.pop()
        finally:
            self.machine.frames.pop()

    def advance(self) -> None:
        """Until it returns or yields, or one of its ``stops`` holds."""
        machine, steps, stops = self.machine, self.steps, self.stops
        while self.next < len(steps) and not (stops and any(stop(self.next) for stop in stops)):
            step = steps[self.next]
            if step.catchers and (handler := self._new_handler(step)) is not None:
                machine.protect(self, handler)
                continue
            self.step = step
            self.next += 1
            try:
                (_METHODS.get(step.name) or machine.unsupported(step))(self, step)
            except Exception as error:
                if step.handler is None:
                    machine.note_failure(error)
                    raise
                del self.stack[step.handler.depth :]
                self.stack += [None, error] if step.handler.keeps_position else [error]
                self.next = step.handler.index

    def _new_handler(self, step: Instruction) -> int | None:
        new = (index for index in step.catchers if index not in self.protected)
        return next((index for index in new if self.machine.guards_ops(self, index)), None)

    def _bound(self, value: Any, name: str) -> Any:
        if value is LOST:
            self.machine.refuse(RefusalCode.LOST_VARIABLE, name=name)
        return value

    def _pop(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        values, self.stack[start:] = self.stack[start:], []
        return values

    def _jump(self, step: Instruction) -> None:
        assert step.target is not None
        self.next = step.target

    # The stack, and variables

    def POP_TOP(self, step: Instruction) -> None:
        self.stack.pop()

    def PUSH_NULL(self, step: Instruction) -> None:
        self.stack.append(NULL)

    def COPY(self, step: Instruction) -> None:
        self.stack.append(self.stack[-step.arg])

    def SWAP(self, step: Instruction) -> None:
        self.stack[-1], self.stack[-step.arg] = self.stack[-step.arg], self.stack[-1]

    def LOAD_CONST(self, step: Instruction) -> None:
        self.stack.append(step.value)

    def LOAD_FAST(self, step: Instruction) -> None:
        if self.locals[step.arg] is NULL:
            raise UnboundLocalError(f"the local variable '{step.value}' has no value")
        self.stack.append(self._bound(self.locals[step.arg], step.value))

    def LOAD_FAST_AND_CLEAR(self, step: Instruction) -> None:
        self.stack.append(self.locals[step.arg])
        self.locals[step.arg] = NULL

    def STORE_FAST(self, step: Instruction) -> None:
        self.locals[step.arg] = self.stack.pop()

    def DELETE_FAST(self, step: Instruction) -> None:
        self.locals[step.arg] = NULL

    def MAKE_CELL(self, step: Instruction) -> None:
        value = self.locals[step.arg]
        self.locals[step.arg] = CellType() if value is NULL else CellType(value)

    def LOAD_DEREF(self, step: Instruction) -> None:
        value = self.machine.load_cell(self.locals[step.arg], step.value)
        self.stack.append(self._bound(value, step.value))

    def STORE_DEREF(self, step: Instruction) -> None:
        self.machine.store_cell(self.locals[step.arg], step.value, self.stack.pop())

    def DELETE_DEREF(self, step: Instruction) -> None:
        self.machine.store_cell(self.locals[step.arg], step.value, None)
        del self.locals[step.arg].cell_contents

    def LOAD_GLOBAL(self, step: Instruction) -> None:
        self.stack.append(self.machine.load_global(self.function, step.value))

    def STORE_GLOBAL(self, step: Instruction) -> None:
        self.machine.store_global(self.function, step.value, self.stack.pop())

    def IMPORT_NAME(self, step: Instruction) -> None:
        level, names = self._pop(2)
        self.stack.append(self.machine.import_module(self.function, step.value, names, level))

    def IMPORT_FROM(self, step: Instruction) -> None:
        self.stack.append(self.machine.get_attribute(self.stack[-1], step.value))

    # Attributes and items

    def LOAD_ATTR(self, step: Instruction) -> None:
        self.stack.append(self.machine.attempt("get_attribute", self.stack.pop(), step.value))

    def LOAD_SUPER_ATTR(self, step: Instruction) -> None:
        owner = self.machine.call(*self._pop(3))
        self.stack.append(self.machine.get_attribute(owner, step.value))

    def STORE_ATTR(self, step: Instruction) -> None:
        value, owner = self._pop(2)
        self.machine.set_attribute(owner, step.value, value)

    def BINARY_SUBSCR(self, step: Instruction) -> None:
        self.stack.append(self.machine.attempt("get_item", *self._pop(2)))

    def BINARY_SLICE(self, step: Instruction) -> None:
        container, start, stop = self._pop(3)
        self.stack.append(self.machine.attempt("get_item", container, slice(start, stop)))

    def STORE_SUBSCR(self, step: Instruction) -> None:
        value, container, key = self._pop(3)
        self.machine.attempt("set_item", container, key, value)

    def STORE_SLICE(self, step: Instruction) -> None:
        value, container, start, stop = self._pop(4)
        self.machine.attempt("set_item", container, slice(start, stop), value)

    def DELETE_SUBSCR(self, step: Instruction) -> None:
        self.machine.attempt("delete_item", *self._pop(2))

    # Operators

    def BINARY_OP(self, step: Instruction) -> None:
        self.stack.append(self.machine.attempt("operate", step.value, *self._pop(2)))

    COMPARE_OP = BINARY_OP

    def UNARY_NEGATIVE(self, step: Instruction) -> None:
        self.stack.append(self.machine.attempt("operate_on_one", "neg", self.stack.pop()))

    def UNARY_POSITIVE(self, step: Instruction) -> None:
        self.stack.append(self.machine.attempt("operate_on_one", "pos", self.stack.pop()))

    def UNARY_INVERT(self, step: Instruction) -> None:
        self.stack.append(self.machine.attempt("operate_on_one", "invert", self.stack.pop()))

    def UNARY_NOT(self, step: Instruction) -> None:
        self.stack.append(self.machine.as_bool(self.stack.pop(), negated=True))

    def TO_BOOL(self, step: Instruction) -> None:
        self.stack.append(self.machine.as_bool(self.stack.pop()))

    def IS_OP(self, step: Instruction) -> None:
        answer = self.machine.attempt("is_same", *self._pop(2))
        self.stack.append(self.machine.as_bool(answer, negated=True) if step.arg else answer)

    def CONTAINS_OP(self, step: Instruction) -> None:
        item, container = self._pop(2)
        answer = self.machine.attempt("contains", container, item)
        self.stack.append(self.machine.as_bool(answer, negated=bool(step.arg)))

    # Containers and text

    def BUILD_TUPLE(self, step: Instruction) -> None:
        self.stack.append(tuple(self._pop(step.arg)))

    def BUILD_LIST(self, step: Instruction) -> None:
        self.stack.append(self._pop(step.arg))

    def BUILD_SET(self, step: Instruction) -> None:
        self.stack.append(self.machine.call(set, self._pop(step.arg)))

    def BUILD_SLICE(self, step: Instruction) -> None:
        self.stack.append(slice(*self._pop(step.arg)))

    def BUILD_MAP(self, step: Instruction) -> None:
        values = self._pop(2 * step.arg)
        self._push_dict(values[::2], values[1::2])

    def BUILD_CONST_KEY_MAP(self, step: Instruction) -> None:
        *values, keys = self._pop(step.arg + 1)
        self._push_dict(keys, values)

    def _push_dict(self, keys: list[Any], values: list[Any]) -> None:
        self.stack.append({})
        for key, value in zip(keys, values, strict=True):
            self.machine.set_item(self.stack[-1], key, value)

    def LIST_APPEND(self, step: Instruction) -> None:
        value = self.stack.pop()
        self.stack[-step.arg].append(value)

    def LIST_EXTEND(self, step: Instruction) -> None:
        values = self.stack.pop()
        self.machine.extend(self.stack[-step.arg], values)

    def LIST_TO_TUPLE(self, step: Instruction) -> None:
        self.stack.append(tuple(self.stack.pop()))

    def SET_ADD(self, step: Instruction) -> None:
        value = self.stack.pop()
        self.machine.call(set.add, self.stack[-step.arg], value)

    def SET_UPDATE(self, step: Instruction) -> None:
        values = self.stack.pop()
        self.machine.call(set.update, self.stack[-step.arg], values)

    def MAP_ADD(self, step: Instruction) -> None:
        key, value = self._pop(2)
        self.machine.set_item(self.stack[-step.arg], key, value)

    def DICT_UPDATE(self, step: Instruction) -> None:
        items = self.machine.call(dict, self.stack.pop())
        if step.name == "DICT_MERGE" and (twice := items.keys() & self.stack[-step.arg].keys()):
            raise TypeError(f"got multiple values for the keyword argument '{min(twice)}'")
        self.stack[-step.arg].update(items)

    DICT_MERGE = DICT_UPDATE

    def UNPACK_SEQUENCE(self, step: Instruction) -> None:
        self.stack += reversed(self.machine.unpack(self.stack.pop(), step.arg))

    def UNPACK_EX(self, step: Instruction) -> None:
        after, before = divmod(step.arg, 256)
        self.stack += reversed(self.machine.unpack_around(self.stack.pop(), before, after))

    def FORMAT_VALUE(self, step: Instruction) -> None:
        spec = self.stack.pop() if step.arg & 4 else ""
        self.stack.append(self.machine.text(self.stack.pop(), _CONVERSIONS.get(step.arg & 3), spec))

    def CONVERT_VALUE(self, step: Instruction) -> None:
        self.stack.append(self.machine.text(self.stack.pop(), _CONVERSIONS[step.arg], ""))

    def FORMAT_SIMPLE(self, step: Instruction) -> None:
        self.stack.append(self.machine.text(self.stack.pop(), None, ""))

    def FORMAT_WITH_SPEC(self, step: Instruction) -> None:
        value, spec = self._pop(2)
        self.stack.append(self.machine.text(value, None, spec))

    def BUILD_STRING(self, step: Instruction) -> None:
        parts = self._pop(step.arg)
        is_known = all(isinstance(part, str) for part in parts)
        self.stack.append("".join(parts) if is_known else RunTimeText(str.join, "", parts))

    # Jumps and loops

    JUMP = _jump

    def POP_JUMP_IF_TRUE(self, step: Instruction) -> None:
        jumps_on = "TRUE" in step.name

        def surviving() -> bool | None:
            """The answer to go on with, if the other one only raises."""
            if always_raises(self.steps, self.next):
                return jumps_on
            return not jumps_on if always_raises(self.steps, step.target or 0) else None

        arms = {jumps_on: lambda: self._jump(step), not jumps_on: lambda: None}
        condition = self.machine.condition(self.stack.pop(), surviving)
        if type(condition) is Traced:
            self.machine.branch(self, condition, arms[True], arms[False])
        else:
            arms[condition]()

    POP_JUMP_IF_FALSE = POP_JUMP_IF_TRUE

    def GET_ITER(self, step: Instruction) -> None:
        self.stack.append(self.machine.iterate_any(self.stack.pop()))

    def FOR_ITER(self, step: Instruction) -> None:
        def leave() -> None:
            self.stack.pop()
            self._jump(step)

        if isinstance(self.stack[-1], OpenIterator):
            self.machine.loop_over(self, self.stack[-1], leave)
        elif (item := next(self.stack[-1], NULL)) is NULL:
            leave()
        else:
            self.stack.append(item)

    def SEND(self, step: Instruction) -> None:
        """Of ``yield from``. Nothing can send a value to our generators."""
        if isinstance(self.stack[-2], OpenIterator):
            self.machine.refuse(RefusalCode.NEEDS_LENGTH)
        try:
            self.stack[-1] = next(self.stack[-2])
        except StopIteration as stop:
            self.stack[-2:] = [stop.value]
            self._jump(step)
            self.next += self.steps[self.next].name == "END_SEND"

    # Functions

    def RETURN_VALUE(self, step: Instruction) -> None:
        self.stack, self.next = self.stack[-1:], len(self.steps)
        self.locals = [NULL] * len(self.locals)  # so that arms which return agree in them

    def RETURN_GENERATOR(self, step: Instruction) -> None:
        self.stack.append(Generator(self))
        self.resumes_at, self.next = self.next, len(self.steps)

    def YIELD_VALUE(self, step: Instruction) -> None:
        if self.sink is not None:
            self.sink.append(self.stack.pop())
            self.stack.append(None)
        elif self.stops:
            self.machine.refuse(RefusalCode.NEEDS_LENGTH)
        else:
            self.resumes_at, self.next = self.next, len(self.steps)

    def KW_NAMES(self, step: Instruction) -> None:
        self.keywords = step.value

    def CALL_KW(self, step: Instruction) -> None:
        self.keywords = self.stack.pop()
        self.CALL(step)

    def CALL(self, step: Instruction) -> None:
        names, self.keywords = self.keywords, ()
        keywords = dict(zip(names, self._pop(len(names)), strict=True))
        values = [value for value in self._pop(step.arg - len(names) + 2) if value is not NULL]
        if values[0] is super and len(values) == 1:
            values += self._arguments_of_super()
        self.stack.append(self.machine.attempt("call", *values, **keywords))

    def _arguments_of_super(self) -> list[Any]:
        first, names = self.locals[0], self.code.co_freevars
        if self.code.co_varnames[0] in self.code.co_cellvars:
            first = first.cell_contents
        cell = self.locals[names.index("__class__") - len(names)]
        return [self.machine.load_cell(cell, "__class__"), first]

    def CALL_FUNCTION_EX(self, step: Instruction) -> None:
        keywords = self.stack.pop() if step.arg & 1 else NULL
        function, args = (value for value in self._pop(3) if value is not NULL)
        keywords = {} if keywords is NULL else self.machine.call(dict, keywords)
        self.machine.extend(values := list[Any](), args)
        self.stack.append(self.machine.attempt("call", function, *values, **keywords))

    def MAKE_FUNCTION(self, step: Instruction) -> None:
        code = self.stack.pop()
        cells = tuple(CellType() for _ in code.co_freevars)
        self.stack.append(FunctionType(code, self.function.__globals__, closure=cells))
        for flag in (8, 4, 2, 1):  # before 3.13, its attributes lie under the code
            if step.arg & flag:
                self._set_function_attribute(flag)

    def SET_FUNCTION_ATTRIBUTE(self, step: Instruction) -> None:
        self._set_function_attribute(step.arg)

    def _set_function_attribute(self, flag: int) -> None:
        value, function = self._pop(2)
        if flag == 8:  # it comes first, and a closure cannot be assigned
            function = FunctionType(function.__code__, function.__globals__, closure=value)
        elif flag in (1, 2):
            setattr(function, "__defaults__" if flag == 1 else "__kwdefaults__", value)
        self.stack.append(function)

    # Exceptions

    def RAISE_VARARGS(self, step: Instruction) -> None:
        error = self._pop(step.arg)[0] if step.arg else self.handled
        error = self.machine.call(error) if isinstance(error, type) else error
        if not isinstance(error, Exception | Traced):  # SystemExit must not end the trace
            self.machine.unsupported(step)
        self.machine.throw(error)

    def RERAISE(self, step: Instruction) -> None:
        if type(error := self.stack.pop()) is Traced:
            self.machine.throw(error)
        raise error

    def INTRINSIC_STOPITERATION_ERROR(self, step: Instruction) -> None:
        """``Generator`` does this, as it has to before 3.12."""

    def PUSH_EXC_INFO(self, step: Instruction) -> None:
        self.stack.insert(-1, self.handled)
        self.handled = self.stack[-1]

    def POP_EXCEPT(self, step: Instruction) -> None:
        self.handled = self.stack.pop()

    def CHECK_EXC_MATCH(self, step: Instruction) -> None:
        classes = self.stack.pop()
        self.stack.append(self.machine.attempt("call", isinstance, self.stack[-1], classes))

    def BEFORE_WITH(self, step: Instruction) -> None:
        manager = self.stack.pop()
        self.stack.append(self.machine.context_method(manager, "__exit__"))
        self.stack.append(self.machine.call(self.machine.context_method(manager, "__enter__")))

    def LOAD_SPECIAL(self, step: Instruction) -> None:
        self.stack.append(self.machine.context_method(self.stack.pop(), step.value))

    def WITH_EXCEPT_START(self, step: Instruction) -> None:
        error, leave = self.stack[-1], self.stack[-step.arg]
        if type(error) is not Traced:
            self.stack.append(self.machine.call(leave, type(error), error, None))
            return
        kind = self.machine.attempt("call", type, error)
        traceback = self.machine.get_attribute(error, "__traceback__")
        self.stack.append(self.machine.call(leave, kind, error, traceback))


_METHODS = {name: method for name, method in vars(Frame).items() if name.isupper()}


class Generator:
    """What a generator function returns."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def __iter__(self) -> "Generator":
        return self

    def __next__(self) -> Any:
        frame = self.frame
        if frame.resumes_at is None:
            raise StopIteration
        frame.next, frame.resumes_at = frame.resumes_at, None
        frame.stack.append(None)
        try:
            value = frame.run()
        except StopIteration as error:
            raise RuntimeError("generator raised StopIteration") from error
        if frame.resumes_at is None:
            raise StopIteration(value)
        return value

    @property
    def is_open(self) -> bool:
        """Whether it is an expression over items that only a run knows."""
        return any(isinstance(value, OpenIterator) for value in self.frame.locals[:1])


def bind(
    function: FunctionType,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    default: Callable[[int | str], Any],
) -> list[Any]:
    """The arguments in the order of the code's variables.

    ``default`` takes a position from the end or a keyword, and gives ``NULL`` if there is none.
    """
    code, kwargs = function.__code__, dict(kwargs)
    count = code.co_argcount
    values = []
    for index, name in enumerate(code.co_varnames[: count + code.co_kwonlyargcount]):
        is_named = name in kwargs and index >= code.co_posonlyargcount
        if index < min(count, len(args)):
            values.append(NULL if is_named else args[index])
        elif is_named:
            values.append(kwargs.pop(name))
        else:
            values.append(default(index - count if index < count else name))
        if values[-1] is NULL:
            raise TypeError(f"{code.co_qualname}() needs one value for '{name}'")
    for flag, rest in ((inspect.CO_VARARGS, args[count:]), (inspect.CO_VARKEYWORDS, kwargs)):
        if code.co_flags & flag:
            values.append(rest)
        elif rest:
            raise TypeError(f"{code.co_qualname}() got an argument that it does not take")
    return values
