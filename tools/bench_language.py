"""The perplexity of SmolLM2-135M over the float model's, beside the peers.

The text is Debian's `fortunes`, in windows of 256 tokens: four topics calibrate, and four others
score. fxquant's files run in ONNX Runtime; a model that cannot be exported is simulated, and its
row says so.

  int8     the default config
  dynamic  activations ranged at run time, without calibration and with it
  w4       4-bit weights in groups of 32 and float activations, after refine
"""

import functools
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from common import peers, pretrained
from common.options import add_names, parser_of
from torch import Tensor, nn

import fxquant

GROUP = 32
CONFIGS = {
    "int8": fxquant.Config(),
    "dynamic": fxquant.Config(dynamic_activations=True),
    "w4": fxquant.Config(weight_bits=4, group_size=GROUP, activation_bits=None),
}
PEERS = ("onnxruntime", "nncf", "nncf-awq", "torchao")
Model = Callable[[Tensor], Tensor]


@torch.no_grad()
def perplexity(model: Model, windows: Tensor) -> float:
    losses = [F.cross_entropy(model(ids[None])[0, :-1], ids[1:]).item() for ids in windows]
    return math.exp(sum(losses) / len(losses))


def own_rows(
    case: str, model: nn.Module, batches: Sequence[Tensor], folder: Path
) -> Iterator[tuple[str, Model]]:
    def deployed(step: str) -> tuple[str, Model]:
        share = fxquant.inspect(prepared).summary["int8_layer_mac_share"]
        facts = f"{seconds:.0f} s, {share:.1%} of the layers' MACs in integers"
        converted, path = fxquant.convert(prepared), folder / "fxquant.onnx"
        try:
            fxquant.export(converted, path, batches[0])
        except fxquant.ExportError as error:
            print(f"  The export failed: {error}", flush=True)
            return f"fxquant, {step} ({facts}, simulated)", converted
        size = path.stat().st_size / 1e6
        return f"fxquant, {step} ({facts}, {size:.0f} MB)", peers.onnx_session(path)

    start = time.process_time()
    prepared = fxquant.auto_prepare(model, batches[0][:, :16], config=CONFIGS[case])
    seconds = time.process_time() - start
    if case == "dynamic":
        yield deployed("uncalibrated")
    start = time.process_time()
    fxquant.calibrate(prepared, batches)
    if case == "w4":
        fxquant.refine(prepared, batches)
    seconds += time.process_time() - start
    yield deployed("refined" if case == "w4" else "calibrated")


def peer_rows(
    case: str, model: nn.Module, batches: Sequence[Tensor], file: Callable[[], Path]
) -> Iterator[tuple[str, str, Callable[[], Model]]]:
    """Each peer that applies, the name of its row, and how to build its model."""
    if case == "int8":
        yield "onnxruntime", "quantize_static", lambda: peers.onnxruntime_static(file(), batches)
        yield "nncf", "NNCF", lambda: peers.nncf_static(file(), batches, is_transformer=True)
    elif case == "dynamic":
        yield "onnxruntime", "quantize_dynamic", lambda: peers.onnxruntime_dynamic(file())
        yield "nncf", "NNCF, 8-bit weights", lambda: peers.nncf_weights(file())
        yield "torchao", "torchao", lambda: peers.torchao_dynamic(model)
    else:
        yield "onnxruntime", "MatMulNBits", lambda: peers.onnxruntime_four_bits(file(), GROUP)
        yield "torchao", "torchao", lambda: peers.torchao_four_bits(model, GROUP)
        yield "nncf", "NNCF", lambda: peers.nncf_weights(file(), GROUP)
        name = "NNCF, with AWQ and scale estimation"
        yield "nncf-awq", name, lambda: peers.nncf_weights(file(), GROUP, batches)


def main() -> None:
    parser = parser_of(__doc__)
    add_names(parser, "--cases", list(CONFIGS))
    add_names(parser, "--peers", PEERS)
    parser.add_argument("--only-peers", action="store_true", help="leave fxquant's rows out")
    parser.add_argument("--calibration", type=int, default=16, help="windows")
    parser.add_argument("--scored", type=int, default=16, help="windows")
    parser.add_argument("--layers", type=int, help="keep only the first blocks, to try the tool")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    model = pretrained.language_model(options.layers)
    batches = pretrained.windows(pretrained.CALIBRATION_TOPICS, options.calibration).split(1)
    scored = pretrained.windows(pretrained.SCORED_TOPICS, options.scored)
    exact = perplexity(model, scored)
    print(
        f"{torch.get_num_threads()} threads, {scored.numel()} tokens, float perplexity {exact:.2f}"
    )

    def score(name: str, quantized: Model) -> None:
        found = perplexity(quantized, scored)
        print(f"  {name}: {found:.2f}, {found / exact:.3f} times float", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "float.onnx")
        file = functools.cache(lambda: peers.export_float(model, batches[0], path))
        for case in options.cases:
            print(f"{case}:", flush=True)
            for row in () if options.only_peers else own_rows(case, model, batches, Path(folder)):
                score(*row)
            for peer, name, build in peer_rows(case, model, batches, file):
                if peer in options.peers:
                    peers.attempt(name, lambda name=name, build=build: score(name, build()))


if __name__ == "__main__":
    main()
