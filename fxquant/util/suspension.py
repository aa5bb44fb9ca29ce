"""Suspends a function in the middle of any call, as a generator could only in its own frame."""

import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable, Iterator

import torch

from fxquant.util import torch_private


class _Cancelled(BaseException):
    """Not an Exception, which the function might catch."""


class Suspendable:
    """A function with a thread of its own, which runs only while ``resume`` waits for it.

    It starts with the torch settings and context variables of the thread that made this object.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        self.is_running = self.is_done = self._is_cancelled = False
        self.error: BaseException | None = None  # that has ended it
        # Ctrl-C cannot leave these locked, as it can a Semaphore.
        self._go, self._stopped = queue.SimpleQueue[None](), queue.SimpleQueue[None]()
        main = functools.partial(self._main, function, _settings_of_this_thread())
        self.thread = threading.Thread(
            target=contextvars.copy_context().run, args=(main,), name="fxquant", daemon=True
        )

    def resume(self, timeout: float) -> bool:
        """Run it until it suspends or ends. False if it has done neither in time."""
        if self.thread.ident is None:
            self.thread.start()
        self.is_running = True
        self._go.put(None)
        try:
            self._stopped.get(timeout=timeout)
        except queue.Empty:
            return False
        self.is_running = False
        return True

    def suspend(self) -> None:
        """For the function to call."""
        self._stopped.put(None)
        self._wait()

    def end_if_cancelled(self) -> None:
        """For the function to call."""
        if self._is_cancelled:
            raise _Cancelled

    def cancel(self, timeout: float) -> None:
        """Unwind the function from where it is suspended, or else from where it next would be."""
        self._is_cancelled = True
        self._go.put(None)
        if self.thread.is_alive():
            self.thread.join(timeout)

    def _wait(self) -> None:
        self.end_if_cancelled()
        self._go.get()
        self.end_if_cancelled()

    def _main(
        self, function: Callable[[], object], settings: contextlib.AbstractContextManager[None]
    ) -> None:
        try:
            with contextlib.suppress(_Cancelled):
                self._wait()
                with settings:
                    function()
        except BaseException as error:  # noqa: BLE001 - it is for the thread that waits
            self.error = error
        self.is_done = True
        self._stopped.put(None)


def _settings_of_this_thread() -> contextlib.AbstractContextManager[None]:
    """A block that gives them to another."""
    is_inferring, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    kinds = [kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.is_autocast_enabled(kind)]
    casts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    modes = torch_private.function_modes()

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inferring))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            for kind, dtype in casts.items():  # with a cache, each thread would copy the weights
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            if stream is not None:
                torch.cuda.set_stream(stream)  # and its device
            stack.callback(torch_private.set_function_modes, [])
            torch_private.set_function_modes(modes)
            yield

    return settings()
