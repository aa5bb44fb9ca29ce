"""The one door to torch's private names. Each has a test, so a change in torch shows here first."""

import contextlib
import ctypes
import functools
import inspect
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import _symbolic_trace
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import (
    SpectralNorm,
    SpectralNormLoadStateDictPreHook,
    SpectralNormStateDictHook,
)
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])
Hooks = dict[int, Callable[..., Any]]

BatchNorm = nn.modules.batchnorm._BatchNorm
Convolution = nn.modules.conv._ConvNd
OPERATOR_TYPES = (torch._ops.OpOverloadPacket, torch._ops.OpOverload)

OPERATOR_NAMESPACES = (torch._ops._Ops, torch._ops._OpNamespace, *OPERATOR_TYPES)
# As they were before any exporter patched them.
MODULE_PROTOCOL = {name: vars(nn.Module)[name] for name in ("__call__", "__getattr__")}
# Where a module keeps its members, in the order in which it looks for one.
PARAMETERS, BUFFERS, CHILDREN = MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
_hook_names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

check_that = torch._assert
log_api_usage = torch._C._log_api_usage_once
# What Python code asks to learn whether an exporter or a compiler runs it, with the eager answer.
TRACING_QUERIES = {
    torch._C._is_tracing: False,
    torch._C._get_tracing_state: None,
    torch.fx._symbolic_trace.is_fx_tracing: False,
}

COMPILED_CHILD = "_orig_mod"  # where torch.compile's wrapper keeps the model
WRAPPED_CHILDREN = (COMPILED_CHILD, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
COMPILED_CALL = "_compiled_call_impl"  # what Module.compile() binds to a module
FORWARD_UNDER_AUTOCAST = "_original_forward"  # where Accelerate keeps the forward that it wraps
GRAPH_ATTRIBUTE, CODE_ATTRIBUTE = "_graph", "_code"  # what GraphModule's methods read
LINES_ATTRIBUTE = "_lineno_map"  # what the compiler reads, wherever it meets that forward's code
# Private functions and arguments that a torch function mode or an exported graph shows by name.
ASSERT, SET_GRAD_ENABLED, STACK_LEVEL = "_assert", "_set_grad_enabled", "_stacklevel"
RNN_HOUSEKEEPING = ("_cudnn_rnn_flatten_weight", "_use_cudnn_rnn")
UNSAFE_VIEW, NEAREST_EXACT = "_unsafe_view", "_upsample_nearest"
# Torch's own frames that wrap a user's function, by file and function.
CONTEXT_DECORATOR_FRAME = ("_contextlib.py", "decorate_context")
AUTOCAST_DECORATOR_FRAME = ("autocast_mode.py", "decorate_autocast")
COMPILER_DISABLED_FRAME = ("_compile.py", "inner")
COMPILER_TAG_FRAME = ("mutation_guard.py", "tag")  # once it has run, each new module passes here
COMPILED_FRAME = ("eval_frame.py", "compile_wrapper")


def frame_of(code: CodeType) -> tuple[str, str]:
    """Its file and its function. Torch 2.16 names a context's wrapper after that context."""
    file = os.path.basename(code.co_filename)
    is_wrapper = file == CONTEXT_DECORATOR_FRAME[0] and code.co_freevars == ("ctx_factory", "func")
    if is_wrapper and not code.co_flags & inspect.CO_GENERATOR:
        return CONTEXT_DECORATOR_FRAME
    return file, code.co_name


def is_context_decorator(function: object) -> bool:
    """Whether it is the wrapper that ``no_grad``, ``autocast`` or their kin put on a function."""
    code = getattr(function, "__code__", None)
    return (code and frame_of(code)) in (CONTEXT_DECORATOR_FRAME, AUTOCAST_DECORATOR_FRAME)


def is_compiled_wrapper(value: object) -> bool:
    """Whether it is what ``torch.compile(module)`` returns."""
    compiler = sys.modules.get("torch._dynamo.eval_frame")  # slow to import, if nothing has yet
    return compiler is not None and isinstance(value, compiler.OptimizedModule)


def child_table(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's children, with repeats and None."""
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The live set of the buffers that a state_dict leaves out."""
    return module._non_persistent_buffers_set


def tables_in(attributes: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The children, parameters and buffers in a module's pickled ``__dict__``."""
    return attributes["_modules"], attributes["_parameters"], attributes["_buffers"]


def forward_pre_hooks(module: nn.Module) -> Hooks:
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> Hooks:
    return module._forward_hooks


def hook_tables(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the hooks that a call of the module runs are kept: a dict, and a key in it."""
    return [(vars(module), name) for name in _hook_names]


def global_hook_tables() -> list[tuple[dict[str, Any], str]]:
    return [(vars(nn.modules.module), f"_global{name}") for name in _hook_names]


def remove_forward_pre_hook(module: nn.Module, key: int) -> None:
    """For a copy of a module, which the hook's handle does not know."""
    module._forward_pre_hooks.pop(key, None)
    module._forward_pre_hooks_with_kwargs.pop(key, None)


def remove_spectral_norm_state_hooks(module: nn.Module) -> None:
    kinds = (SpectralNormStateDictHook, SpectralNormLoadStateDictPreHook)
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if isinstance(getattr(hook, "hook", hook), kinds):
                del hooks[key]


def load_pre_hooks(module: nn.Module) -> dict[Any, Any]:
    return module._load_state_dict_pre_hooks


def is_loading_strictly() -> bool:
    """Torch tells each module True, whatever ``load_state_dict`` was given."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    loading = (frame for frame in frames if frame.f_code is nn.Module.load_state_dict.__code__)
    return any(frame.f_locals["strict"] for frame in itertools.islice(loading, 1))


def remove_load_hooks(module: nn.Module) -> None:
    module._load_state_dict_pre_hooks.clear()


def rebuilt_by(hook: object) -> str | None:
    """The name of the tensor that a pruning or norm hook computes before each forward."""
    if isinstance(hook, BasePruningMethod):
        return hook._tensor_name
    return hook.name if isinstance(hook, (SpectralNorm, WeightNorm)) else None


def refresh_rnn_weights(module: nn.RNNBase) -> None:
    module._init_flat_weights()


class ModuleEvents:
    """Goes before ``nn.Module``, and gives public names to the private methods that we extend."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        return super()._apply(self.on_move(fn), *args, **kwargs)  # type: ignore[misc]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self.before_load(state, prefix)
        super()._load_from_state_dict(state, prefix, *args)  # type: ignore[misc]

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)  # type: ignore[misc]
        self.after_save(state, prefix)

    def on_move(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Returns what ``to()`` and its kin will apply to each tensor."""
        return convert

    def before_load(self, state: dict[str, Any], prefix: str) -> None:
        """May change ``state``, also for the module's children."""

    def after_save(self, state: dict[str, Any], prefix: str) -> None:
        """May change the module's own entries in ``state``."""


def root_events(
    after_move: Callable[[Any, Callable[[Tensor], Tensor]], None],
    before_load: Callable[[Any, dict[str, Any], str], None],
) -> type:
    """As ``ModuleEvents``, for a user's class, to which no public name may be added."""

    class RootEvents:
        def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
            result = super()._apply(fn, *args, **kwargs)  # type: ignore[misc]
            after_move(self, fn)
            return result

        def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
            before_load(self, state, prefix)
            super()._load_from_state_dict(state, prefix, *args)  # type: ignore[misc]

    return RootEvents


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    module._apply(convert)


class ReplicatesAsModule:
    """Goes before ``GraphModule``, whose own way to replicate rebuilds the class."""

    _replicate_for_data_parallel = nn.Module._replicate_for_data_parallel


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(action: Callable[[], None]) -> None:
    """Runs it when the present backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def rendezvous_store() -> Any:
    """The key-value store through which the ranks have found each other."""
    return torch.distributed.distributed_c10d._get_default_store()


def hidden_from_compiler(function: Function) -> Function:
    """As ``torch.compiler.disable``, but it never imports the compiler.

    That takes seconds, and Ctrl-C in the middle of it leaves torch unable to compile.
    """
    hidden = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call  # type: ignore[return-value]


def constant_for_compiler(function: Function) -> Function:
    """As ``torch.compiler.assume_constant_result``, which would import the whole compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_operator_function(function: object) -> bool:
    """Whether it is one of torch's ops that are written in C."""
    name = getattr(function, "__name__", "")
    homes = ("_VariableFunctions", "_nn", "_fft", "_linalg", "_special", "_sparse")
    return any(getattr(getattr(torch._C, home), name, None) is function for home in homes)


def copy_each(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(destinations), list(sources))


def operator_schemas(name: str) -> list[torch.FunctionSchema]:
    return torch._C._jit_get_schemas_for_operator(f"aten::{name}")


def is_tensor_type(schema_type: object) -> bool:
    return isinstance(schema_type, torch.TensorType)


def is_tensor_list_type(schema_type: object) -> bool:
    return isinstance(schema_type, torch.ListType) and is_tensor_type(schema_type.getElementType())


def holds_tensor_type(schema_type: Any) -> bool:
    return is_tensor_type(schema_type) or any(map(holds_tensor_type, schema_type.containedTypes()))


def is_fx_wrapped(scope: dict[str, Any], name: str) -> bool:
    """Whether ``torch.fx.wrap`` has marked a name in a module's globals."""
    return (id(scope), name) in _symbolic_trace._wrapped_fns_to_patch


def without_fx_patch(function: Any) -> Any:
    """While FX or ``torch.export`` runs, it replaces the globals that ``torch.fx.wrap`` marks."""
    marks = {"_Patcher__fx_already_patched", "_fx_already_patched"}  # by version
    return function if marks.isdisjoint(vars(function)) else function.__wrapped__


def checkpoint_entries() -> list[tuple[object, str]]:
    """Where activation checkpointing takes its function. Each is looked up on every use."""
    name = "_checkpoint_without_reentrant_generator"
    name = f"{name}_impl" if hasattr(checkpoint, f"{name}_impl") else name
    return [(checkpoint, name), (checkpoint.CheckpointFunction, "apply")]


def function_modes() -> list[Any]:
    """This thread's torch function modes, outermost first."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(i) for i in range(count)] if count else []


def set_function_modes(modes: Sequence[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


class DispatchMode(TorchDispatchMode):
    """Sees this thread's ATen ops. A ``with`` block would also set flags of the whole process."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the whole compiler

    def start(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def stop(self) -> None:
        """Does nothing unless it is the innermost mode."""
        count = torch._C._len_torch_dispatch_stack()
        if count and torch._C._get_dispatch_stack_at(count - 1) is self:
            torch._C._pop_torch_dispatch_stack(None)


def argument_names(overload: Any) -> list[str]:
    return [argument.name for argument in overload._schema.arguments]


def below_autograd() -> Any:
    """In this block a dispatch mode sees composite ops whole, such as ``linear``."""
    return torch._C._AutoDispatchBelowAutograd()


def write_count(tensor: Tensor) -> int:
    """It grows with each write in place. A tensor made in inference mode does not count."""
    return 0 if tensor.is_inference() else tensor._version


def cpu_has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


@contextlib.contextmanager
def sizes_of_one_stay_dynamic() -> Iterator[None]:
    """Otherwise ``torch.export`` takes an example's batch of one for a constant."""
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def drop_input_checks(program: "torch.export.ExportedProgram") -> None:
    """No file keeps these checks of input sizes, and torch 2.9 cannot run its own for *args."""
    getattr(program, "_guards_code", []).clear()


def decomposed_quantization_ops() -> Any:
    import torch.ao.quantization.fx._decomposed  # registers them

    return torch.ops.quantized_decomposed


SOFTMAX = torch.ops.aten._softmax.default
TO_COPY = torch.ops.aten._to_copy.default
BATCH_NORM_IN_EVAL = torch.ops.aten._native_batch_norm_legit_no_training.default
ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default
PACK_SEQUENCE, PAD_SEQUENCE = torch._pack_padded_sequence, torch._pad_packed_sequence


def assume(*conditions: Any) -> None:
    """Tells ``torch.export`` what holds of sizes that depend on the data."""
    for condition in conditions:
        torch._check(condition)


def schema_of(target: object) -> torch.FunctionSchema | None:
    """None unless it is one overload of an op."""
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


has_storage = torch._C._has_storage


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_jit_tracing() -> bool:
    return torch._C._is_tracing()


def is_watching_ops() -> bool:
    """Whether something would miss what is computed outside torch's ops, or cannot follow it."""
    return (
        has_dispatch_mode()
        or is_jit_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def references_to(tensor: Tensor) -> int:
    """From C++. Its Python object counts as one, however many names that has."""
    return tensor._use_count()  # type: ignore[attr-defined]


def base_of(tensor: Tensor) -> Tensor | None:
    """What it is a view of."""
    return tensor._base


def tensors_sharing(tensor: Tensor) -> int:
    """How many tensors lie on its memory, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


@functools.cache
def native_library() -> ctypes.CDLL:
    """Its symbols include those of the libraries that torch links to, such as OpenMP."""
    return ctypes.CDLL(torch._C.__file__)


def current_gpu() -> int:
    """As ``torch.cuda.current_device``, without its checks."""
    return torch._C._cuda_getDevice()


def current_stream(device: int) -> int:
    """The address of ``torch.cuda.current_stream(device)``, which takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)
