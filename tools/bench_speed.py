"""Speed as ratios to peers in the same run. Run it on a quiet machine.

python tools/bench_speed.py qat|compile|onnx|x86|runtimes|prepare|calibrate|billion [--threads N]
"""

import argparse
import copy
import gc
import multiprocessing
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from common import networks, peers
from torch import Tensor, nn

import fxquant
from fxquant.report.timing.clock import race
from fxquant.report.timing.inference import in_float
from fxquant.util.values import tensors_in


def yolo() -> nn.Module:
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel("yolo11n.yaml", verbose=False)


TRAINED = {
    "ResNet-18": (torchvision.models.resnet18, (8, 3, 224, 224)),
    "MobileNetV3-Small": (torchvision.models.mobilenet_v3_small, (8, 3, 224, 224)),
    "ViT-Tiny": (partial(timm.create_model, "vit_tiny_patch16_224"), (4, 3, 224, 224)),
    "YOLO11n": (yolo, (4, 3, 320, 320)),
}
DEPLOYED = {
    "MobileNetV3-Small": (torchvision.models.mobilenet_v3_small, (224, 224)),
    "LiteSegmenter": (networks.LiteSegmenter, (784, 1240)),
    "ResNet-18": (torchvision.models.resnet18, (224, 224)),
    "TinyYolo": (networks.TinyYolo, (416, 416)),
    "NestedU": (networks.NestedU, (224, 224)),
}


skipped: set[str] = set()  # models and contenders


def step(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    sum(y.mean() for y in tensors_in(model(x)) if y.requires_grad).backward()


def kept_bytes(model: nn.Module, x: Tensor) -> int:
    """Of each distinct tensor that autograd keeps for backward, parameters included."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(storage.nbytes() for storage in storages.values())


def working(builders: dict[str, Callable[[], object]], trial: Callable[[object], object]) -> dict:
    def build(builder: Callable[[], object]) -> object:
        trial(built := builder())
        return built

    built = {
        name: peers.attempt(name, partial(build, builder))
        for name, builder in builders.items()
        if name not in skipped
    }
    return {name: each for name, each in built.items() if each is not None}


def calibrated(model: nn.Module, x: Tensor) -> nn.Module:
    """It then has smoothing factors and bias corrections."""
    fxquant.calibrate(prepared := fxquant.auto_prepare(model, copy=True), [x], check_accuracy=False)
    return prepared


def qat() -> None:
    """A QAT step over the float step, and in brackets the memory kept for backward."""
    for name, (build, shape) in TRAINED.items():
        model, x = build(), torch.randn(shape)
        builders = {
            "float": lambda model=model: model,
            "fxquant": partial(fxquant.auto_prepare, model, copy=True),
            "calibrated": partial(calibrated, model, x),
            "torch.ao": partial(peers.torch_ao_qat, model, x),
            "PT2E": partial(peers.torchao_qat, model, x),
            "Brevitas": partial(peers.brevitas_layers, model),
        }
        models = working(builders, partial(step, x=x))
        times = race({key: partial(step, each, x) for key, each in models.items()}, 30, 7)
        kept = {key: kept_bytes(each, x) for key, each in models.items()}
        ratios = (
            f"{k} {times[k] / times['float']:.2f} ({kept[k] / kept['float']:.2f})"
            for k in list(models)[1:]
        )
        print(f"{name}: float {times['float']:.0f} ms, {', '.join(ratios)}", flush=True)


def compiled() -> None:
    """The compiled QAT step over the eager QAT step and the eager float step."""
    for name, (build, shape) in TRAINED.items():
        torch.compiler.reset()  # or another model's shapes would make this one's dynamic
        model, x = build(), torch.randn(shape)
        ours = torch.compile(fxquant.auto_prepare(model, copy=True), fullgraph=True)
        models = {"eager": fxquant.auto_prepare(model, copy=True), "float": model, "ours": ours}
        models["compiled float"] = torch.compile(copy.deepcopy(model))
        times = race({key: partial(step, each, x) for key, each in models.items()}, 0, 7)
        print(
            f"{name}: {times['ours'] / times['eager']:.2f} of eager QAT, "
            f"{times['ours'] / times['float']:.2f} of float; compiled float takes "
            f"{times['compiled float'] / times['float']:.2f} of float",
            flush=True,
        )


def converted(
    name: str, target: str, size: tuple[int, int] | None = None
) -> tuple[nn.Module, nn.Module, Tensor]:
    model, x = DEPLOYED[name][0](), torch.randn(1, 3, *(size or DEPLOYED[name][1]))
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
    with torch.no_grad():
        model(torch.cat([x, -x]))  # random weights need fitted statistics, or their values vanish
    prepared = fxquant.auto_prepare(model.eval(), target=target)
    fxquant.calibrate(prepared, [x])
    return model, fxquant.convert(prepared), x


@torch.no_grad()
def report(name: str, models: dict[str, Callable[[Tensor], object]], x: Tensor) -> None:
    times = race({key: partial(each, x) for key, each in models.items()}, 6, 5)
    ours = times.pop("fxquant")
    print(
        f"{name}: {ours:.2f} ms; "
        f"{', '.join(f'{k} {t:.2f} ms ({t / ours:.2f})' for k, t in times.items())}",
        flush=True,
    )


def onnx() -> None:
    """Batch 1 in ONNX Runtime. In brackets, how many times as fast fxquant's file is."""
    for name in DEPLOYED:
        model, ours, x = converted(name, "onnxruntime")
        with tempfile.TemporaryDirectory() as folder:
            fxquant.export(ours, path := Path(folder, "int8.onnx"), x)
            float_file = peers.export_float(model, x, Path(folder, "float.onnx"))
            builders = {
                "fxquant": partial(peers.onnx_session, path),
                "float": partial(peers.onnx_session, float_file),
            }
            builders["quantize_static"] = partial(peers.onnxruntime_static, float_file, [x])
            report(name, working(builders, lambda run, x=x: run(x)), x)


def x86() -> None:
    """Batch 1 in torch. In brackets, how many times as fast the lowered model is."""
    for name, size in (("ResNet-18", None), ("LiteSegmenter", None), ("NestedU", (448, 448))):
        if name in skipped:
            continue
        model, ours, x = converted(name, "x86", size)
        builders = {"fxquant": partial(fxquant.lower, ours, x), "float": lambda model=model: model}
        builders["torch.ao"] = partial(peers.torch_ao_static, model, [x])
        report(name, working(builders, lambda run, x=x: run(x)), x)


def runtimes() -> None:
    """Batch 1, beside float in the same runtime."""
    targets = ("onnxruntime_vnni", "openvino", "litert", "xnnpack", "reference")
    for target in (each for each in targets if each not in skipped):
        names = ("ResNet-18", "MobileNetV3-Small")[: 1 if target == "reference" else 2]
        for name in (each for each in names if each not in skipped):
            model, ours, x = converted(name, target)
            exact = in_float(model, x, fxquant.Target.named(target))
            report(f"{target}, {name}", {"fxquant": fxquant.lower(ours, x), "float": exact}, x)


def prepare() -> None:
    model, x = torchvision.models.resnet50(), torch.randn(1, 3, 224, 224)
    contenders = {
        "ours": partial(fxquant.auto_prepare, model),
        "copy": partial(copy.deepcopy, model),
    }
    times = race(contenders | {"torch.ao": partial(peers.torch_ao_qat, model, x)}, 0, 5)
    print(
        f"ResNet-50: {times['ours']:.0f} ms, prepare_qat_fx "
        f"{times['torch.ao'] - times['copy']:.0f} ms"
    )
    for nodes in (1000, 3000, 10000):
        blocks = (torchvision.models.resnet.BasicBlock(2, 2) for _ in range(nodes // 7))  # of 7 ops
        model = nn.Sequential(*blocks)
        gc.collect()
        start = time.perf_counter()
        fxquant.auto_prepare(model)
        seconds = time.perf_counter() - start
        gc.collect()
        tracemalloc.start()
        fxquant.auto_prepare(model)
        print(
            f"{nodes} ops: {seconds:.2f} s, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB at "
            "the peak",
            flush=True,
        )
        tracemalloc.stop()


def peak_megabytes(count: int) -> float:
    prepared = fxquant.auto_prepare(torchvision.models.resnet18())
    fxquant.calibrate(prepared, (torch.randn(10, 3, 64, 64) for _ in range(count)))
    return resident_peak()


def resident_peak() -> float:
    """In MB. Linux's own figure: that of getrusage is inherited from the parent."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def calibrate() -> None:
    for count in (10, 100):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(
                f"{count} batches: {pool.apply(peak_megabytes, [count]):.0f} MB resident at the "
                "peak"
            )


def billion() -> None:
    """The main job on a Llama with random weights: each step's time, and the peak so far."""
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=4, use_cache=False)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(1000, (1, 32))
    print(f"{model.num_parameters() / 1e9:.2f} G parameters")

    def timed(function: Callable[..., Any], *args: object) -> Any:
        start, result = time.perf_counter(), function(*args)
        seconds = time.perf_counter() - start
        print(f"{function.__name__}: {seconds:.0f} s, {resident_peak() / 1e3:.1f} GB", flush=True)
        return result

    prepared = timed(fxquant.auto_prepare, model, ids)
    timed(fxquant.calibrate, prepared, [ids])
    ours = timed(fxquant.convert, prepared)
    del model, prepared
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        timed(fxquant.export, ours, Path(folder, "int8.onnx"), ids)


def main() -> None:
    functions = qat, onnx, x86, runtimes, prepare, calibrate, billion
    benchmarks = {function.__name__: function for function in functions} | {"compile": compiled}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument(
        "--skip", nargs="+", default=[], help="names of models, targets or contenders"
    )
    options = parser.parse_args()
    skipped.update(options.skip)
    for models in (TRAINED, DEPLOYED):
        for name in skipped & models.keys():
            del models[name]
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    for name in options.benchmarks:
        torch.manual_seed(0)
        print(f"{name}, {options.threads} threads. {benchmarks[name].__doc__ or ''}")
        benchmarks[name]()


if __name__ == "__main__":
    main()
