"""A calibration that fails leaves the model's state as it was."""

import contextlib
from collections.abc import Iterator

from torch import nn


@contextlib.contextmanager
def undone_on_error(store: nn.Module) -> Iterator[None]:
    saved = {key: tensor.clone() for key, tensor in store.state_dict().items()}
    try:
        yield
    except BaseException:
        store.load_state_dict(saved)
        raise
