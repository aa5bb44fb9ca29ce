"""Lets the ranks of a distributed job calibrate as one process would on all their data."""

import contextlib
import time
from collections.abc import Iterator
from typing import TypeVar

import torch.distributed as dist

from fxquant.errors import CalibrationError, FallbackWarning, first_line, warn
from fxquant.prepared import distributed
from fxquant.util.torch_private import rendezvous_store

T = TypeVar("T")
_LONGEST_WAIT = 60.0  # seconds


class Ranks:
    """Those that work together: all of them, or else this one alone."""

    def __init__(self, are_together: bool) -> None:
        self.are_together = are_together
        self.own = dist.get_rank() if are_together else 0

    @classmethod
    def of_those_that_come(cls, caller: str) -> "Ranks":
        """All, if each makes this call in time. No collective call is made to find that out."""
        if not distributed.is_running():
            return cls(False)
        store = dist.PrefixStore("fxquant", rendezvous_store())
        meeting = store.add("meetings", 0)
        # The others may be waiting at a barrier, which has the same timeout.
        timeout = rendezvous_store().timeout.total_seconds()
        end = time.monotonic() + min(timeout / 3, _LONGEST_WAIT)
        count = store.add(f"{meeting}/ranks", 1)
        while count < dist.get_world_size() and time.monotonic() < end:
            time.sleep(0.01)
            count = store.add(f"{meeting}/ranks", 0)
        verdict = "all" if count == dist.get_world_size() else "alone"
        are_together = store.compare_set(f"{meeting}/verdict", "", verdict) == b"all"
        store.compare_set("meetings", str(meeting), str(meeting + 1))
        if not are_together:
            warn(
                FallbackWarning(
                    f"{caller}() uses only rank {dist.get_rank()}'s data, since the others did not "
                    "call it in time. Call it on each rank, or load this one's state_dict there."
                )
            )
        return cls(are_together)

    def gather(self, value: T) -> list[T]:
        """Each rank's value. Its tensors must be on the CPU."""
        if not self.are_together:
            return [value]
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Or the others would wait for a rank that has raised."""
        try:
            yield
        except Exception as error:
            self.gather(first_line(error))
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                raise CalibrationError(f"Rank {rank} has failed, so nothing was changed. {failure}")
