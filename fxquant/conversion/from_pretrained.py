"""``from_pretrained``: opens the folder of a prepared or converted Hugging Face model."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import fx, nn

from fxquant.conversion.loading import rebuilt
from fxquant.errors import CheckpointError, MissingExtraError, first_line
from fxquant.match.patterns import Pattern
from fxquant.preparation import pretrained
from fxquant.preparation.prepare import usable
from fxquant.prepared.store import STORE
from fxquant.util.copying import structural_copy
from fxquant.util.files import FilePath, user_path


def from_pretrained(
    folder: FilePath, model: nn.Module | None = None, patterns: Iterable[Pattern] = ()
) -> fx.GraphModule:
    """Return the prepared or converted model that wrote a folder with ``save_pretrained``.

    No code in the folder runs. The result is in eval mode.

    Args:
        folder: A local folder.
        model: For a class that Transformers does not have, or a PEFT model: the float model, with
            the folder's weights if it was a prepared one. It is not changed.
        patterns: Those that ``auto_prepare`` was given.

    Raises:
        CheckpointError: The folder is not one of ours, is damaged, or is for another model.
        MissingExtraError: Transformers is not installed.

    Example:
        >>> import tempfile, torch, transformers, fxquant
        >>> config = transformers.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1)
        >>> prepared = fxquant.auto_prepare(transformers.BertModel(config))
        >>> fxquant.calibrate(prepared, [ids := torch.randint(9, (4, 8))])
        >>> fxquant.convert(prepared).save_pretrained(folder := tempfile.mkdtemp())
        >>> fxquant.from_pretrained(folder)(ids).last_hidden_state.shape
        torch.Size([4, 8, 12])
    """
    saved = pretrained.read(folder)
    if model is None:
        model = _float_model(user_path(folder), saved)
    else:
        model = structural_copy(usable(model), clone=True)
    return rebuilt(folder, model.eval(), saved.recipe, saved.converted or None, patterns)


def _float_model(folder: Path, saved: pretrained.Saved) -> nn.Module:
    try:
        import transformers
    except ImportError as error:
        raise MissingExtraError.of("transformers", "from_pretrained()", error) from error
    if (folder / "adapter_config.json").is_file():
        raise CheckpointError(
            f"{folder} holds PEFT adapters. Load them with peft.PeftModel.from_pretrained, and "
            "pass that as model=."
        )
    options = {"attn_implementation": saved.attention, "local_files_only": True}
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **options)
        cls: Any = getattr(transformers, (config.architectures or ["?"])[0], None)
        if transformers.PreTrainedModel not in getattr(cls, "__mro__", ()):
            raise ValueError(f"Transformers has no class {config.architectures}")
        if saved.converted:
            model = cls(config)
            for parameter in model.parameters():  # as loading does, which leaves the buffers
                parameter.data = parameter.data.to(config.dtype)
            if (folder / "generation_config.json").is_file():
                model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
            return model
        with _quiet(transformers.logging):  # it would list each of our keys as unexpected
            model, found = cls.from_pretrained(folder, output_loading_info=True, **options)
    except (OSError, RuntimeError, ValueError) as error:
        raise CheckpointError(
            f"{folder} cannot be opened ({first_line(error)}). For a class of your own, pass the "
            "float model as model=."
        ) from error
    strangers = {key for key in found["unexpected_keys"] if STORE not in key.split(".")}
    if wrong := {*found["missing_keys"], *strangers}:
        raise CheckpointError(
            f"The weights in {folder} do not fit its config: {min(wrong)} is in only one of them. "
            "Pass the float model, with those weights, as model=."
        )
    return model


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
