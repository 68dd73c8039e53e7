"""Defers signal handlers, so that Ctrl-C cannot interrupt an update of several data structures."""

import signal
import threading
from types import FrameType
from typing import Any

# The signals that terminals, job schedulers and timeouts send. Windows has only the first two.
_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGHUP")
_SIGNALS = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]


class DeferredSignals:
    """A context manager that runs the Python handlers of signals received in its block after the block.

    Example:
        >>> previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
        >>> try:
        ...     with DeferredSignals():
        ...         signal.raise_signal(signal.SIGINT)
        ...         print("completed")
        ... except KeyboardInterrupt:
        ...     print("interrupted")
        completed
        interrupted
        >>> _ = signal.signal(signal.SIGINT, previous)
    """

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._received: dict[int, FrameType | None] = {}
        self._has_exited = False

    def __enter__(self) -> None:
        # Python runs signal handlers in the main thread only.
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._handle_signal)
        except BaseException:
            # A handler that was not yet replaced has raised.
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        self._has_exited = True
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        while self._received:
            number, frame = self._received.popitem()
            self._handlers[number](number, frame)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        self._received[number] = frame
        if self._has_exited:
            # The signal arrived while the handlers were being restored.
            self.__exit__()
