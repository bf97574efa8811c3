"""Running the quantizers' tasks in threads: one for each core, or one for each device."""

import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

T = TypeVar("T")

_worker = threading.local()  # in a pool's thread: its `device`, and the pool's event `stopping`


def core_count() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def run_all(task: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Map `task` over `items` on every core."""
    return list(in_threads(task, items, [None] * core_count()))


def in_threads(
    task: Callable[[Any], T], items: Sequence[Any], devices: Sequence[jax.Device | None]
) -> Generator[T, None, None]:
    """The results of `task`, in order. The first failure is raised, and stops the other tasks.

    Each of `devices` is the default device of one thread. A call from within such a thread runs
    serially, as every core or device is busy already.
    """
    if stopping := getattr(_worker, "stopping", None):
        for item in items:
            if stopping.is_set():
                raise CancelledError
            yield task(item)
        return
    if min(len(devices), len(items)) < 2:
        yield from map(task, items)
        return
    free, stop = list(devices), threading.Event()

    def start() -> None:
        _worker.device, _worker.stopping = free.pop(), stop

    def on_own_device(item: Any) -> T:
        with jax.default_device(_worker.device):
            return task(item)

    with ThreadPoolExecutor(len(devices), "q7x2-quantizer", start) as pool:
        try:
            yield from pool.map(on_own_device, items)
        finally:
            stop.set()
