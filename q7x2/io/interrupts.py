"""Making Ctrl-C work every time.

Python raises `KeyboardInterrupt` only in the main thread and between bytecodes, so not while XLA
compiles or runs. It also drops the exception if it lands in a finalizer, and finalizers often run
just after such a long call. So a command ends its process from another thread, and a function of
the library has a dropped interrupt raised again.
"""

import _thread
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

INTERRUPTED = 128 + signal.SIGINT  # the exit status, as shells report it

# Hold this for a few quick steps that must not be parted, such as the renames of a model's shards.
uninterrupted = threading.RLock()

_cleanups: dict[object, Callable[[], object]] = {}
_REPEAT_SECONDS = 0.01  # enough for the main thread to leave the finalizer


@contextmanager
def cleaning_up(cleanup: Callable[[], object]) -> Iterator[None]:
    """Call `cleanup` when the block ends, even if `exiting_on_interrupt` ends the process."""
    _cleanups[key := object()] = cleanup
    try:
        yield
    finally:
        with uninterrupted:
            del _cleanups[key]
            cleanup()


@contextmanager
def exiting_on_interrupt(message: str) -> Iterator[None]:
    """Let Ctrl-C print `message` and end the process at once. Use it around a whole program.

    After the block Ctrl-C is ignored, because the work is done and the status should say so.
    """
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield  # for example, a shell has started us in the background
        return
    # Python writes a signal's number to this socket as soon as it arrives, whatever is running.
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())
    signal.signal(signal.SIGINT, lambda *_: None)
    threading.Thread(target=_exit_on_interrupt, args=(receiver, message), daemon=True).start()
    try:
        yield
    finally:
        with uninterrupted:
            signal.signal(signal.SIGINT, signal.SIG_IGN)


def _exit_on_interrupt(signals: socket.socket, message: str) -> None:
    while signals.recv(1)[0] != signal.SIGINT:
        pass
    with uninterrupted:
        try:
            for cleanup in reversed(list(_cleanups.values())):
                with suppress(OSError):
                    cleanup()
            if sys.__stderr__ is not None:  # not `print`, as the main thread may hold its lock
                start = "\n" if os.isatty(2) else ""  # to get past a progress bar
                os.write(2, f"{start}{message}\n".encode())
        finally:
            os._exit(INTERRUPTED)


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Raise `KeyboardInterrupt` again whenever a finalizer drops it in this block."""
    if threading.current_thread() is not threading.main_thread():
        yield  # no other thread is ever interrupted
        return

    def repeat(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(_REPEAT_SECONDS, _thread.interrupt_main).start()
        else:
            usual(dropped)

    usual, sys.unraisablehook = sys.unraisablehook, repeat
    try:
        yield
    finally:
        sys.unraisablehook = usual
