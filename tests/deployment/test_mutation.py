"""A part of tools/mutate_exports.py: real back ends with a fault planted."""

import pytest
from mutation.planting import FAULTS, Outcome, Subject


@pytest.mark.parametrize(
    ("model", "target", "bits", "step"),
    [
        ("perceptron", "onnxruntime", 8, 2),
        ("perceptron", "onnxruntime", 2, 1),
        ("classifier", "onnxruntime", 8, 3),
        ("perceptron", "reference", 4, 1),
        ("perceptron", "x86", 8, 1),
    ],
)
def test_faults_larger_than_the_quantization_are_caught(model, target, bits, step):
    subject = Subject(model, target, bits)  # which raises if the model without a fault is refused
    outcomes = {
        fault: subject.plant(fault, is_example_poor=bool(index % 2))
        for index, fault in enumerate(FAULTS[target][::step])
    }
    assert [fault for fault, outcome in outcomes.items() if outcome is Outcome.MISSED] == []
    assert list(outcomes.values()).count(Outcome.CAUGHT) >= len(outcomes) / 5
