"""Runs one function's bytecode. Whatever touches a value is left to a ``Machine``.

An instruction that has no method here is refused.
"""

import inspect
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any, NoReturn, Protocol

from fxquant.trace.instructions import Instruction, always_raises, instructions

NULL: Any = object()  # an unbound local, or the empty slot beside a callable
_CONVERSIONS = {1: str, 2: repr, 3: ascii}


class Machine(Protocol):
    """Python's operations on values, which may be proxies or belong to the outside."""

    frames: list["Frame"]

    def unsupported(self, instruction: Instruction) -> NoReturn: ...
    def note_failure(self, error: Exception) -> None: ...
    def load_global(self, function: FunctionType, name: str) -> Any: ...
    def load_cell(self, cell: CellType, name: str) -> Any: ...
    def store_cell(self, cell: CellType, name: str, value: Any) -> None: ...
    def import_module(self, function: FunctionType, name: str, names: Any, level: int) -> Any: ...
    def get_attribute(self, owner: Any, name: str) -> Any: ...
    def set_attribute(self, owner: Any, name: str, value: Any) -> None: ...
    def get_item(self, container: Any, key: Any) -> Any: ...
    def set_item(self, container: Any, key: Any, value: Any) -> None: ...
    def delete_item(self, container: Any, key: Any) -> None: ...
    def operate(self, symbol: str, left: Any, right: Any) -> Any: ...
    def operate_on_one(self, name: str, value: Any) -> Any: ...
    def contains(self, container: Any, item: Any) -> Any: ...
    def is_same(self, left: Any, right: Any) -> bool: ...
    def truth(self, value: Any, surviving: Callable[[], bool | None] = ...) -> bool: ...
    def iterate(self, value: Any) -> Iterator[Any]: ...
    def unpack(self, value: Any, length: int) -> list[Any]: ...
    def text(self, value: Any, conversion: Callable[[Any], str] | None, spec: Any) -> Any: ...
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...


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
        self.is_done = False

    def run(self) -> Any:
        """Until it returns or yields."""
        self.machine.frames.append(self)
        try:
            while True:
                self.step = step = self.steps[self.next]
                self.next += 1
                if step.name == "RETURN_GENERATOR":
                    return Generator(self)
                if step.name in ("RETURN_VALUE", "YIELD_VALUE"):
                    self.is_done = step.name == "RETURN_VALUE"
                    return self.stack.pop()
                try:
                    (_METHODS.get(step.name) or self.machine.unsupported(step))(self, step)
                except Exception as error:
                    if step.handler is None:
                        self.is_done = True
                        self.machine.note_failure(error)
                        raise
                    del self.stack[step.handler.depth :]
                    self.stack += [None, error] if step.handler.keeps_position else [error]
                    self.next = step.handler.index
        finally:
            self.machine.frames.pop()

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
        self.stack.append(self.locals[step.arg])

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
        self.stack.append(self.machine.load_cell(self.locals[step.arg], step.value))

    def STORE_DEREF(self, step: Instruction) -> None:
        self.machine.store_cell(self.locals[step.arg], step.value, self.stack.pop())

    def DELETE_DEREF(self, step: Instruction) -> None:
        self.machine.store_cell(self.locals[step.arg], step.value, None)
        del self.locals[step.arg].cell_contents

    def LOAD_GLOBAL(self, step: Instruction) -> None:
        self.stack.append(self.machine.load_global(self.function, step.value))

    def IMPORT_NAME(self, step: Instruction) -> None:
        level, names = self._pop(2)
        self.stack.append(self.machine.import_module(self.function, step.value, names, level))

    def IMPORT_FROM(self, step: Instruction) -> None:
        self.stack.append(self.machine.get_attribute(self.stack[-1], step.value))

    # Attributes and items

    def LOAD_ATTR(self, step: Instruction) -> None:
        self.stack.append(self.machine.get_attribute(self.stack.pop(), step.value))

    def LOAD_SUPER_ATTR(self, step: Instruction) -> None:
        owner = self.machine.call(*self._pop(3))
        self.stack.append(self.machine.get_attribute(owner, step.value))

    def STORE_ATTR(self, step: Instruction) -> None:
        value, owner = self._pop(2)
        self.machine.set_attribute(owner, step.value, value)

    def BINARY_SUBSCR(self, step: Instruction) -> None:
        self.stack.append(self.machine.get_item(*self._pop(2)))

    def BINARY_SLICE(self, step: Instruction) -> None:
        container, start, stop = self._pop(3)
        self.stack.append(self.machine.get_item(container, slice(start, stop)))

    def STORE_SUBSCR(self, step: Instruction) -> None:
        value, container, key = self._pop(3)
        self.machine.set_item(container, key, value)

    def STORE_SLICE(self, step: Instruction) -> None:
        value, container, start, stop = self._pop(4)
        self.machine.set_item(container, slice(start, stop), value)

    def DELETE_SUBSCR(self, step: Instruction) -> None:
        self.machine.delete_item(*self._pop(2))

    # Operators

    def BINARY_OP(self, step: Instruction) -> None:
        self.stack.append(self.machine.operate(step.value, *self._pop(2)))

    COMPARE_OP = BINARY_OP

    def UNARY_NEGATIVE(self, step: Instruction) -> None:
        self.stack.append(self.machine.operate_on_one("neg", self.stack.pop()))

    def UNARY_POSITIVE(self, step: Instruction) -> None:
        self.stack.append(self.machine.operate_on_one("pos", self.stack.pop()))

    def UNARY_INVERT(self, step: Instruction) -> None:
        self.stack.append(self.machine.operate_on_one("invert", self.stack.pop()))

    def UNARY_NOT(self, step: Instruction) -> None:
        self.stack.append(not self.machine.truth(self.stack.pop()))

    def TO_BOOL(self, step: Instruction) -> None:
        self.stack.append(self.machine.truth(self.stack.pop()))

    def IS_OP(self, step: Instruction) -> None:
        self.stack.append(self.machine.is_same(*self._pop(2)) != bool(step.arg))

    def CONTAINS_OP(self, step: Instruction) -> None:
        item, container = self._pop(2)
        self.stack.append(self.machine.truth(self.machine.contains(container, item)) != step.arg)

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
        values = self.machine.iterate(self.stack.pop())
        self.stack[-step.arg].extend(values)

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
        values = list(self.machine.iterate(self.stack.pop()))
        if (end := len(values) - after) < before:
            raise ValueError("not enough values to unpack")
        self.stack += reversed([*values[:before], values[before:end], *values[end:]])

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
        unknown = [part for part in parts if not isinstance(part, str)]
        self.stack.append(unknown[0] if unknown else "".join(parts))

    # Jumps and loops

    JUMP = _jump

    def POP_JUMP_IF_TRUE(self, step: Instruction) -> None:
        jumps_on = "TRUE" in step.name

        def surviving() -> bool | None:
            """The answer to go on with, if the other one only raises."""
            if always_raises(self.steps, self.next):
                return jumps_on
            return not jumps_on if always_raises(self.steps, step.target or 0) else None

        if self.machine.truth(self.stack.pop(), surviving) == jumps_on:
            self._jump(step)

    POP_JUMP_IF_FALSE = POP_JUMP_IF_TRUE

    def POP_JUMP_IF_NONE(self, step: Instruction) -> None:
        if self.machine.is_same(self.stack.pop(), None) != ("NOT" in step.name):
            self._jump(step)

    POP_JUMP_IF_NOT_NONE = POP_JUMP_IF_NONE

    def JUMP_IF_TRUE_OR_POP(self, step: Instruction) -> None:
        if self.machine.truth(self.stack[-1]) == ("TRUE" in step.name):
            self._jump(step)
        else:
            self.stack.pop()

    JUMP_IF_FALSE_OR_POP = JUMP_IF_TRUE_OR_POP

    def GET_ITER(self, step: Instruction) -> None:
        self.stack.append(self.machine.iterate(self.stack.pop()))

    def FOR_ITER(self, step: Instruction) -> None:
        self.stack.append(next(self.stack[-1], NULL))
        if self.stack[-1] is NULL:
            self._pop(2)
            self._jump(step)

    def SEND(self, step: Instruction) -> None:
        """Of ``yield from``. Nothing can send a value to our generators."""
        try:
            self.stack[-1] = next(self.stack[-2])
        except StopIteration as stop:
            self.stack[-2:] = [stop.value]
            self._jump(step)
            self.next += self.steps[self.next].name == "END_SEND"

    # Functions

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
        self.stack.append(self.machine.call(*values, **keywords))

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
        self.stack.append(self.machine.call(function, *self.machine.iterate(args), **keywords))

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
        if not isinstance(error, Exception):  # such as SystemExit, which must not end the trace
            self.machine.unsupported(step)
        raise error

    def RERAISE(self, step: Instruction) -> None:
        raise self.stack.pop()

    def INTRINSIC_STOPITERATION_ERROR(self, step: Instruction) -> None:
        """``Generator`` does this, as it has to before 3.12."""

    def PUSH_EXC_INFO(self, step: Instruction) -> None:
        self.stack.insert(-1, self.handled)
        self.handled = self.stack[-1]

    def POP_EXCEPT(self, step: Instruction) -> None:
        self.handled = self.stack.pop()

    def CHECK_EXC_MATCH(self, step: Instruction) -> None:
        classes = self.stack.pop()
        self.stack.append(self.machine.call(isinstance, self.stack[-1], classes))


_METHODS = {name: method for name, method in vars(Frame).items() if name.isupper()}


class Generator:
    """What a generator function returns."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def __iter__(self) -> "Generator":
        return self

    def __next__(self) -> Any:
        if self.frame.is_done:
            raise StopIteration
        self.frame.stack.append(None)
        try:
            value = self.frame.run()
        except StopIteration as error:
            raise RuntimeError("generator raised StopIteration") from error
        if self.frame.is_done:
            raise StopIteration(value)
        return value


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
