"""Finds out, before any training is spent, whether the result can be exported."""

import warnings
from typing import Any

from torch import nn

from fxquant.calibration import calibrate
from fxquant.conversion import convert
from fxquant.deployment.capture import capture
from fxquant.errors import Error, FallbackWarning
from fxquant.util import randomness
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments


def export_problem(prepared: nn.Module, example_inputs: Any) -> str | None:
    example, trial = Arguments.of(example_inputs), structural_copy(prepared, clone=True)
    try:
        with randomness.kept(), warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            calibrate(trial, [example], lambda model, batch: batch.feed(model))
            capture(convert(trial), example)
    except Error as error:
        return str(error)
    return None
