"""What we take each private name of torch to mean."""

import inspect
import os
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fxquant.util import torch_private as private


@fx.wrap
def wrapped(x):
    return x


def test_the_batch_norm_of_a_functional_graph():
    program = torch.export.export(torch.nn.BatchNorm1d(2).eval(), (torch.ones(3, 2),))
    nodes = program.run_decompositions({}).graph.nodes
    assert private.BATCH_NORM_IN_EVAL in [node.target for node in nodes]


def test_each_name_has_a_test_here():
    with open(__file__) as file:
        tests = file.read()
    names = [
        name
        for name, value in vars(private).items()
        if name.isupper() or getattr(value, "__module__", None) == private.__name__
    ]
    untested = [name for name in names if f"private.{name}" not in tests]
    assert len(names) > 30 and untested == ["Function"]  # which is a type variable


def test_the_tables_are_the_live_ones():
    norm = nn.BatchNorm1d(2)
    private.child_table(norm)["child"] = child = nn.ReLU()
    private.parameter_table(norm).pop("bias")
    private.buffer_table(norm).pop("running_var")
    private.unsaved_buffers(norm).add("running_mean")
    assert norm.child is child and list(norm.state_dict()) == ["weight", "num_batches_tracked"]
    assert [list(table) for table in private.tables_in(norm.__getstate__())] == [
        ["child"],
        ["weight"],
        ["running_mean", "num_batches_tracked"],
    ]


def test_load_hooks_learn_how_strict_the_load_is():
    seen, model = [], nn.Sequential(nn.ReLU())
    private.load_pre_hooks(model[0])["ours"] = lambda *_: seen.append(private.is_loading_strictly())
    for strict in (True, False):
        model.load_state_dict({}, strict)
    assert seen == [True, False] and not private.is_loading_strictly()


def test_wrappers_keep_their_modules_under_these_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    wrappers = torch.compile(nn.Sequential(), backend="eager"), checkpoint_wrapper(nn.ReLU())
    names = [name for each in wrappers for name in private.child_table(each)]
    assert (*names, FSDP_WRAPPED_MODULE) == private.WRAPPED_CHILDREN


def test_an_action_runs_after_the_last_gradient():
    x, seen = torch.ones(1, requires_grad=True), []
    (y := x * 2).register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


def test_the_rendezvous_store_is_the_groups_own():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        keys = store.num_keys()
        private.rendezvous_store().set("key", "value")
        assert store.num_keys() == keys + 1 and private.rendezvous_store().timeout.total_seconds()
    finally:
        torch.distributed.destroy_process_group()


def test_the_base_classes():
    assert all(issubclass(c, private.BatchNorm) for c in (nn.BatchNorm3d, nn.SyncBatchNorm))
    assert not issubclass(nn.InstanceNorm2d, private.BatchNorm)
    assert all(issubclass(c, private.Convolution) for c in (nn.Conv1d, nn.ConvTranspose3d))
    for operator in (torch.ops.aten.add, torch.ops.aten.add.Tensor):
        assert isinstance(operator, private.OPERATOR_TYPES)


def test_the_stack_of_function_modes():
    with torch.device("meta"), torch.device("cpu"):
        modes = private.function_modes()
    assert private.function_modes() == []
    with TorchFunctionMode() as outer, TorchFunctionMode() as inner:
        both = private.function_modes()
        private.set_function_modes(modes)
        restored = private.function_modes()
        private.set_function_modes(both)
    assert both == [outer, inner] and restored == modes != []


def test_a_dispatch_mode_sees_ops_from_start_to_stop():
    class Names(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(private.argument_names(func))
            return func(*args, **(kwargs or {}))

    seen, mode, x = [], Names(), torch.ones(2)
    mode.start()
    x.add(x)
    mode.stop()
    mode.stop()
    x.neg()
    assert seen == [["self", "other", "alpha"]]


def test_hooks():
    layer, seen = nn.Linear(2, 2), []
    handle = layer.register_forward_pre_hook(lambda *call: seen.append(call), with_kwargs=True)
    assert list(private.forward_pre_hooks(layer)) == [handle.id]
    private.remove_forward_pre_hook(layer, handle.id)
    layer(torch.ones(2))
    assert not seen

    def count(tables):
        return sum(len(table[name]) for table, name in tables)

    kinds = ("forward_pre_hook", "forward_hook", "full_backward_hook", "full_backward_pre_hook")
    for kind in kinds:
        with getattr(layer, f"register_{kind}")(print):
            assert count(private.hook_tables(layer)) == 1
            assert (print in private.forward_hooks(layer).values()) == (kind == "forward_hook")
        with getattr(nn.modules.module, f"register_module_{kind}")(print):
            assert (count(private.global_hook_tables()), count(private.hook_tables(layer))) == (
                1,
                0,
            )


def test_how_a_module_finds_its_members_and_is_called():
    norm = nn.BatchNorm1d(2)
    norm.child = nn.ReLU()
    assert private.MEMBER_TABLES == (private.PARAMETERS, private.BUFFERS, private.CHILDREN)
    firsts = [next(iter(vars(norm)[name])) for name in private.MEMBER_TABLES]
    assert firsts == ["weight", "running_mean", "child"]
    assert private.MODULE_PROTOCOL["__getattr__"](norm, "child") is norm.child
    assert private.MODULE_PROTOCOL["__call__"](norm.child, -torch.ones(1)) == 0


def test_what_the_tracer_knows_of_torchs_functions():
    ops = (torch.cat, F.linear, F.gelu, torch.fft.rfft, torch.linalg.norm, torch.special.expit)
    assert all(map(private.is_operator_function, ops))
    assert not any(map(private.is_operator_function, (torch.is_grad_enabled, F.relu, len)))
    chain = torch.ops, torch.ops.aten, torch.ops.aten.add, torch.ops.aten.add.Tensor
    assert all(isinstance(link, private.OPERATOR_NAMESPACES) for link in chain)
    assert all(query() is answer for query, answer in private.TRACING_QUERIES.items())
    assert private.log_api_usage("fxquant.test") is None
    with pytest.raises(AssertionError, match="why"):
        private.check_that(False, "why")


def test_fx_patches_a_wrapped_function_while_it_traces():
    seen = []
    fx.symbolic_trace(lambda x: seen.append(wrapped) or x)
    assert seen[0] is not wrapped
    assert private.without_fx_patch(seen[0]) is private.without_fx_patch(wrapped) is wrapped


def test_the_compiler_calls_a_constant_function_once():
    calls = []

    @private.constant_for_compiler
    def factor():
        calls.append(os.getpid())  # which it could not trace
        return 2

    compiled = torch.compile(lambda x: x * factor(), backend="eager", fullgraph=True)
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [2, 2, 2] and len(calls) == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "apply", [nn.utils.spectral_norm, nn.utils.weight_norm, lambda m: prune.identity(m, "weight")]
)
def test_hooks_that_rebuild_a_weight(apply):
    (hook,) = private.forward_pre_hooks(apply(nn.Linear(2, 2))).values()
    assert private.rebuilt_by(hook) == "weight" and private.rebuilt_by(print) is None


def test_state_hooks_can_be_removed():
    layer = nn.utils.spectral_norm(nn.Linear(2, 2))
    del layer.weight_u
    private.remove_spectral_norm_state_hooks(layer)
    layer.load_state_dict(dict(layer.state_dict()))  # the hook would miss weight_u
    layer.register_load_state_dict_pre_hook(lambda *_: pytest.fail("it is still there"))
    private.remove_load_hooks(layer)
    assert not layer.load_state_dict(layer.state_dict()).missing_keys


def test_a_recurrent_layer_takes_up_a_replaced_weight():
    layer = nn.RNN(2, 2)
    private.parameter_table(layer)["weight_ih_l0"] = new = nn.Parameter(torch.ones(2, 2))
    private.refresh_rnn_weights(layer)
    assert layer._flat_weights[0] is new


def test_module_events():
    seen = []

    class Own(private.ModuleEvents, nn.Linear):
        def on_move(self, convert):
            return torch.Tensor.half

        def before_load(self, state, prefix):
            state[f"{prefix}bias"] = torch.ones(1)

        def after_save(self, state, prefix):
            del state[f"{prefix}bias"]

    events = private.root_events(lambda *_: seen.append("move"), lambda *_: seen.append("load"))
    model = type("Users", (events, nn.Sequential), {})(Own(1, 1)).double()
    assert list(model.state_dict()) == ["0.weight"] and model[0].weight.dtype == torch.half
    model.load_state_dict(model.state_dict())
    assert model[0].bias == 1 and seen == ["move", "load"]
    private.convert_tensors(layer := nn.Linear(1, 1), torch.Tensor.double)
    assert layer.weight.dtype == torch.double


def test_graph_modules_read_and_replicate():
    module = fx.symbolic_trace(nn.ReLU())
    assert getattr(module, private.GRAPH_ATTRIBUTE) is module.graph
    assert getattr(module, private.CODE_ATTRIBUTE) == module.code
    assert hasattr(module, private.LINES_ATTRIBUTE)
    assert "_replicate_for_data_parallel" in inspect.getsource(nn.parallel.replicate)
    assert private.ReplicatesAsModule._replicate_for_data_parallel(nn.ReLU())._is_replica


def test_the_compiler():
    layer = nn.Linear(2, 2)
    compiled = torch.compile(layer)
    assert private.is_compiled_wrapper(compiled) and not private.is_compiled_wrapper(layer)
    assert compiled.get_submodule(private.COMPILED_CHILD) is layer
    layer.compile()
    assert callable(vars(layer)[private.COMPILED_CALL])
    is_traced = private.hidden_from_compiler(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + is_traced(), backend="eager")(torch.zeros(1)) == 0


@pytest.mark.parametrize(
    ("frame", "decorate"),
    [
        (private.CONTEXT_DECORATOR_FRAME, torch.no_grad()),
        (private.AUTOCAST_DECORATOR_FRAME, torch.autocast("cpu")),
        (private.COMPILER_DISABLED_FRAME, private.hidden_from_compiler),
        (private.COMPILED_FRAME, torch.compile(backend="eager")),
        (private.COMPILER_TAG_FRAME, lambda f: torch.compile(f, backend="eager")() or nn.ReLU),
    ],
)
def test_the_frames_of_decorators(frame, decorate):
    function, called = decorate(lambda: None), set()
    sys.setprofile(lambda f, *_: called.add(private.frame_of(f.f_code)))
    try:
        function()
    finally:
        sys.setprofile(None)
    assert frame in called


def test_private_functions_go_by_these_names():
    class Names(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen[func.__name__] = kwargs or {}
            return func(*args, **(kwargs or {}))

    seen, x = {}, torch.ones(1, 1, 2, 2)
    with Names(), torch.no_grad():
        F.softmax(x, 0)
    assert private.SET_GRAD_ENABLED in seen
    traced = fx.symbolic_trace(lambda x: torch._assert(x, ""))
    assert list(traced.graph.nodes)[1].target.__name__ == private.ASSERT
    assert private.STACK_LEVEL in seen["softmax"]
    for name in (
        *private.RNN_HOUSEKEEPING,
        private.UNSAFE_VIEW,
        f"{private.NEAREST_EXACT}_exact2d",
    ):
        assert any(hasattr(torch.ops.aten, each) for each in (name, f"{name}_flatten_weight"))


def test_backward_is_told_from_forward():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: seen.append(private.is_in_backward()))
    x.sum().backward()
    assert seen == [True] and not private.is_in_backward()


def test_copy_each():
    private.copy_each(
        destinations := [torch.zeros(1), torch.zeros(2)], [torch.ones(1), torch.ones(2)]
    )
    assert torch.cat(destinations).tolist() == [1, 1, 1]


def test_schemas():
    (schema,) = private.operator_schemas("chunk")
    (result,), (tensor, count, _) = schema.returns, schema.arguments
    assert private.is_tensor_list_type(result.type) and not private.is_tensor_type(result.type)
    assert private.is_tensor_type(tensor.type) and not private.is_tensor_list_type(tensor.type)
    assert private.holds_tensor_type(result.type) and not private.holds_tensor_type(count.type)


def test_fx_wrap():
    assert private.is_fx_wrapped(globals(), "wrapped") and not private.is_fx_wrapped(globals(), "F")


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_passes_one_of_its_entries(use_reentrant, monkeypatch):
    seen = []
    for owner, name in private.checkpoint_entries():

        def noting(*args, original=getattr(owner, name), **kwargs):  # noqa: B008
            seen.append(args[0] if args else kwargs["fn"])
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, noting)
    checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=use_reentrant)
    assert seen == [torch.sin]


@pytest.mark.skipif(not os.path.exists("/proc/cpuinfo"), reason="only Linux lists the flags")
def test_vnni():
    with open("/proc/cpuinfo") as file:
        assert private.cpu_has_vnni() == ("avx512_vnni" in file.read())


def test_an_exported_batch_of_one_stays_free():
    size = 1 if torch.__version__ >= "2.10" else 2  # torch 2.9 ignores the setting for an input
    with private.sizes_of_one_stay_dynamic():
        axes = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.export.export(nn.Linear(2, 2), (torch.ones(size, 2),), dynamic_shapes=axes)
    private.drop_input_checks(program)
    assert program.module()(torch.ones(5, 2)).shape == (5, 2)


def test_the_decomposed_ops():
    quantize = private.decomposed_quantization_ops().quantize_per_tensor
    assert quantize(torch.tensor([1.0]), 0.5, 3, -128, 127, torch.int8).tolist() == [5]


def test_where_accelerate_keeps_the_forward():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        model = Accelerator(cpu=True, mixed_precision="bf16").prepare(nn.Linear(2, 2))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert vars(model)[private.FORWARD_UNDER_AUTOCAST].__func__ is nn.Linear.forward


def test_a_write_through_a_view_is_counted():
    before = private.write_count(x := torch.zeros(2))
    x[0] = 0
    assert private.write_count(x) == before + 1


def test_context_decorators_are_told_from_others():
    decorators = torch.no_grad(), torch.autocast("cpu"), torch.compiler.disable
    found = [private.is_context_decorator(decorator(wrapped)) for decorator in decorators]
    assert found == [True, True, False]


def test_the_ops_that_a_capture_meets():
    seen = []

    class Noting(private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2, 2)
    with Noting():
        x.softmax(0).double()
        with private.below_autograd():
            F.linear(x, x)
    assert seen == [private.SOFTMAX, private.TO_COPY, torch.ops.aten.linear.default]
    assert private.schema_of(private.TO_COPY).name == "aten::_to_copy"
    assert private.schema_of(torch.add) is None
    with pytest.raises(RuntimeError, match="dtype"):
        private.ASSERT_METADATA(x, dtype=torch.int8)
    with pytest.raises(RuntimeError):
        private.assume(True, False)


def test_packing_and_padding_undo_each_other():
    x, lengths = torch.tensor([[1.0, 2.0], [3.0, 0.0]]), torch.tensor([2, 1])
    data, batches = private.PACK_SEQUENCE(x, lengths, False)
    padded, found = private.PAD_SEQUENCE(data, batches, False, 0.0, 2)
    assert data.tolist() == [1, 2, 3] and padded.equal(x) and found.equal(lengths)


def test_what_a_kernel_asks_before_it_runs():
    seen, x = [], torch.ones(2)
    torch.vmap(lambda row: seen.append(private.has_storage(row)) or row)(x)
    with FlopCounterMode(display=False):
        seen.append(private.has_dispatch_mode())
    assert seen == [False, True] and private.has_storage(x) and not private.has_dispatch_mode()
    assert private.is_jit_tracing() is False


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_the_present_gpu_and_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_gpu() == torch.cuda.current_device()
        assert private.current_stream(private.current_gpu()) == stream.cuda_stream


def test_what_a_kernel_asks_before_it_overwrites():
    x = torch.ones(4)
    assert private.references_to(x) == private.tensors_sharing(x) == 1
    assert private.base_of(x) is None and private.base_of(view := x[1:]) is x
    assert private.tensors_sharing(view) == private.references_to(x) == 2
    assert not private.is_watching_ops()
    with torch.autograd.forward_ad.dual_level():
        assert private.is_watching_ops()
    assert torch.func.vmap(lambda row: row * private.is_watching_ops())(x).all()
    assert sys.platform != "linux" or private.native_library().GOMP_parallel
