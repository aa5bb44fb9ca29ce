"""Tells the user what a file leaves out, and what the check could not compare."""

from fxquant.errors import warn


class ExportWarning(UserWarning):
    """A file leaves out something that the model returns, or a part of it went unchecked."""


def warn_of_gaps(runtime: str, gaps: list[str]) -> None:
    if gaps:
        warn(
            ExportWarning(
                f"{runtime} was not fully checked: {'; '.join(gaps).rstrip('.')}. Compare it with "
                "the converted model on real data."
            )
        )


def warn_of_left_out(file: str, classes: list[str]) -> None:
    if classes:
        warn(
            ExportWarning(
                f"{file} leaves out the {' and the '.join(classes)} that the model returns: a file "
                "gives only tensors. To have it there, return it as tensors, in a tuple, a dict or "
                "a dataclass."
            )
        )


def warn_of_idle_dynamic_size(file: str) -> None:
    warn(
        ExportWarning(
            f"dynamic_size frees no axis of {file}: it knows only images with their channels "
            "first, token ids and caches. Name the axes, as in dynamic_axes={'x': {1: 'time'}}."
        )
    )


def warn_of_lost_writes(runtime: str, names: list[str]) -> None:
    if names:
        warn(
            ExportWarning(
                f"The model writes to its argument {', '.join(names)}, and {runtime} leaves the "
                "caller's tensor as it was. If you rely on that write, as for a cache, return the "
                "new value."
            )
        )


def warn_of_compiling_each_length(reason: str) -> None:
    warn(
        ExportWarning(
            "The lowered model is compiled again for each length of its input or cache, which is "
            f"slow. {reason}"
        )
    )


def warn_of_lost_quantizers(runtime: str, names: list[str]) -> None:
    if names:
        warn(
            ExportWarning(
                f"{runtime} lacks {len(names)} of the model's quantizers (first: {names[0]}), so "
                "those layers compute in float. The model's code takes another path when it is "
                "exported, as Transformers does by keeping a mask that hides nothing. Calibrate "
                "on inputs that take that path too, such as a padded batch, and convert again."
            )
        )
