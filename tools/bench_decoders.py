"""The speed of quantized decoders at batch 1, beside the peers. Run it on a quiet machine.

generate  SmolLM2-135M in int8, by `lower(...).generate`, beside torch's quantize_dynamic
weights   distilgpt2 with 4-bit weights alone, on one token in ONNX Runtime, beside that
          runtime's MatMulNBits quantizer; and both with their inputs rounded at run time
"""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from common import peers, pretrained
from common.options import add_names, parser_of

import fxquant
from fxquant.report.timing.clock import race

TOKENS, GROUP = 24, 32
Contenders = Callable[[], dict[str, Callable[[], object]]]  # at the present count of threads


def generating(targets: list[str], layers: int | None) -> Contenders:
    options = {"num_hidden_layers": layers} if layers else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        pretrained.LANGUAGE_MODEL, dtype=torch.float32, **options
    ).eval()
    text = pretrained.windows(pretrained.CALIBRATION_TOPICS, 1)
    settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "pad_token_id": 0}
    converted = {}
    for target in targets:
        prepared = fxquant.auto_prepare(model, target=target)
        fxquant.calibrate(prepared, [text], tune_weights=False, check_accuracy=False)
        converted[target] = fxquant.convert(prepared)
    dynamic = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})

    def contenders() -> dict[str, Callable[[], object]]:
        models = {"quantize_dynamic": dynamic, "float": model}
        models |= {target: fxquant.lower(each, text[:, :8]) for target, each in converted.items()}
        return {k: partial(each.generate, text[:, :8], **settings) for k, each in models.items()}

    return contenders


def weights_only(folder: Path) -> Contenders:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", use_cache=False
    )
    model, token = pretrained.OneOutput(model, "logits").eval(), torch.tensor([[464]])
    inputs = {"fxquant": {"activation_bits": None}, "dynamic": {"dynamic_activations": True}}
    for name, settings in inputs.items():
        config = fxquant.Config(weight_bits=4, group_size=GROUP, **settings)
        prepared = fxquant.auto_prepare(model, config=config)
        fxquant.export(fxquant.convert(prepared), folder / f"{name}.onnx", token)
    exact = peers.export_float(model, token, folder / "float.onnx")

    def contenders() -> dict[str, Callable[[], object]]:
        sessions = {"MatMulNBits": peers.onnxruntime_four_bits(exact, GROUP)}
        sessions["at level 4"] = peers.onnxruntime_four_bits(exact, GROUP, accuracy_level=4)
        sessions |= {key: peers.onnx_session(folder / f"{key}.onnx") for key in ("float", *inputs)}
        return {name: partial(run, token) for name, run in sessions.items()}

    return contenders


@torch.no_grad()
def main() -> None:
    parser = parser_of(__doc__)
    add_names(parser, "--cases", ("generate", "weights"))
    add_names(parser, "--targets", ("x86", "onnxruntime"))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--layers", type=int, help="keep only the first blocks, to try the tool")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            "generate": partial(generating, options.targets, options.layers),
            "weights": partial(weights_only, Path(folder)),
        }
        for case in options.cases:
            contenders = cases[case]()
            for threads in options.threads:
                torch.set_num_threads(threads)
                times = race(contenders(), 5, 5)
                peer, first = next(iter(times.items()))
                figures = (f"{name} {ms:.1f} ms ({first / ms:.2f})" for name, ms in times.items())
                print(f"{case}, {threads} threads; speed over {peer}: {', '.join(figures)}")


if __name__ == "__main__":
    main()
