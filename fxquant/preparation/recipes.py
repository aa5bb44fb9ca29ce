"""Plain data from which a converted model's structure can be built again, without any inputs."""

import dataclasses
from collections.abc import Iterator

from torch import Tensor

from fxquant.ir.guards import OPTIONS, Question
from fxquant.layers.weight_quantizer import HEAD, REFINED
from fxquant.preparation.compiler import Compiler
from fxquant.prepared.parts import Parts
from fxquant.prepared.region import Region

# A forward's path, the flags for its ``**kwargs``, and the answers about its arguments.
KindOfCall = tuple[str, dict[str, object], dict[str, bool]]


def recipe_of(prepared: Parts) -> dict[str, object]:
    """Its state's header holds the decisions. ``ranks`` help to plan any other graph."""
    assert isinstance(prepared.builder, Compiler)
    outputs = prepared.builder.context.example_outputs
    return {
        "target": dataclasses.asdict(prepared.target),
        "config": prepared.config.to_dict(),
        "ranks": {name: (len(o.shape), o.dtype.is_floating_point) for name, o in outputs.items()},
        "calls": [kind for region in prepared.regions.values() for kind in _kinds_of_call(region)],
        "state": without_roundings(prepared.store.state_dict()),
    }


def _kinds_of_call(region: Region) -> Iterator[KindOfCall]:
    for variant in region.variants:
        answers = variant.guards.answers
        if variant.program and answers and variant.guards.fit_model():
            options = next((dict(q.classes) for q in answers if q.parameter == OPTIONS), {})
            yield region.path, options, {_text(q): answer for q, answer in answers.items()}


def _text(question: Question) -> str:
    """Part of the format."""
    return f"{question.parameter} {question.test} {question.classes!r}"


def build_calls(prepared: Parts, kinds: list[KindOfCall]) -> None:
    """Build the graphs that were built for calls as they came: a converted model builds none."""
    assert isinstance(prepared.builder, Compiler)
    for path, options, answers in kinds:
        region = prepared.regions.get(path)
        if region is None or region.refusal or (path, options, answers) in _kinds_of_call(region):
            continue

        def ask(q: Question, answers: dict[str, bool] = answers, region: Region = region) -> bool:
            return answers[_text(q)] if _text(q) in answers else region.usual_answer(q)

        prepared.builder.build_unusual(region, region.module, ask, tuple(options.items()))


def without_roundings(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those from ``refine`` are in the converted weights already."""
    kept = {key: tensor for key, tensor in state.items() if not key.endswith(".offsets")}
    for key in (key for key in kept if key.endswith(".fitted")):
        kept[key] = kept[key].clone()
        kept[key][REFINED:HEAD] = 0
    return kept
