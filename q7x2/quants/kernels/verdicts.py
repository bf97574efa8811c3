"""Whether a kernel may run on this kind of device: it must be right, and no slower than XLA."""

import hashlib
import json
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from q7x2.caches import cache_folder
from q7x2.errors import ArgumentError

VARIABLE = "Q7X2_KERNELS"
# For the worst element, as a share of its column's RMS. Two right results in bfloat16 can differ by
# 0.04, and one wrong position in each group of 32 gives about 1.
TOLERANCE = 0.1
REPEATS, ROUNDS = 16, 5  # calls in one program, and timings of that program


class Verdict(NamedTuple):
    uses_kernel: bool
    reason: str

    def __str__(self) -> str:
        return f"{'Pallas' if self.uses_kernel else 'XLA'} ({self.reason})"


class Trial(NamedTuple):
    """Two functions that must agree on the arguments. The first is `REPEATS` inputs, stacked."""

    kernel: Callable[..., Array]
    plain: Callable[..., Array]
    arguments: tuple


UNFINISHED = Verdict(False, "an earlier trial of the kernel did not finish")

Trials = Callable[[ModuleType], Iterable[Trial]]

_verdicts: dict[tuple[str, str], Verdict] = {}
_lock = threading.Lock()  # trials that shared the device would spoil one another's times


def verdict(
    platform: str, name: str, dtype: Any, kernels: Callable[[str], ModuleType], trials: Trials
) -> Verdict:
    """The verdict on the kernel called `name`, for activations of `dtype`.

    `kernels(platform)` imports its module. Its `trials` run once for each kind of device.
    """
    forced, device = os.environ.get(VARIABLE, "").lower(), _device(platform)
    if forced not in ("", "pallas", "xla"):
        raise ArgumentError(f"{VARIABLE} must be pallas or xla, not {forced!r}.")
    if forced == "xla":
        return Verdict(False, f"{VARIABLE}=xla")
    if np.dtype(dtype).name != "bfloat16":
        return Verdict(False, f"the kernel takes bfloat16 activations, not {np.dtype(dtype).name}")
    if platform == "cuda" and device is not None and device.compute_capability != "9.0":
        return Verdict(False, "the kernel needs a Hopper GPU")
    try:
        kernel = kernels(platform)
    except ImportError as error:
        return Verdict(False, f"Pallas cannot be imported: {error}")
    if forced or device is None:
        return Verdict(True, f"{VARIABLE}=pallas" if forced else "compiled without a device")
    key = device.device_kind, name
    with _lock:
        if key not in _verdicts:
            # A new thread is outside whatever trace, mesh or default device the caller is in.
            with ThreadPoolExecutor(1) as pool:
                _verdicts[key] = pool.submit(_remembered, device, name, kernel, trials).result()
        return _verdicts[key]


def _device(platform: str) -> Any:
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None


def _remembered(device: Any, name: str, kernel: ModuleType, trials: Trials) -> Verdict:
    # Hosts must all compile the same program, so there neither times nor old files may decide.
    is_alone = jax.process_count() == 1
    path = _path(device, name) if is_alone else None

    def store(found: Verdict | None) -> None:
        with suppress(OSError):
            if path is not None:
                path.write_text(json.dumps(found), encoding="utf-8")

    with suppress(OSError, ValueError, TypeError):  # a damaged file only means another trial
        if path is not None:
            return Verdict(*json.loads(path.read_bytes()))
    try:
        with jax.default_device(device), jax.enable_x64(False):
            programs = [_compiled(trial) for trial in trials(kernel)]
            store(UNFINISHED)  # a kernel that faults or hangs ends the process, but only once
            found = _judged(programs, is_timed=is_alone)
    except Exception as error:
        if "RESOURCE_EXHAUSTED" in str(error):  # the device may have room next time
            store(None)
        first_line = str(error).strip().partition("\n")[0]
        return Verdict(False, f"the kernel failed with {type(error).__name__}: {first_line:.200}")
    store(found)
    return found


def _path(device: Any, name: str) -> Path | None:
    facts = device.device_kind, device.client.platform_version, jax.__version__, _source(), name
    folder = cache_folder("kernels")
    return folder and folder / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"


@cache
def _source() -> bytes:
    """A digest of the package's code, so that a changed kernel is tried again."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _compiled(trial: Trial) -> list[Callable[[], Array]]:
    """The kernel's program and XLA's. Each makes a call for every slice of the first argument."""

    def repeated(function: Callable[..., Array], inputs: Array, *rest: Any) -> Array:
        return lax.map(lambda x: function(x, *rest), inputs)

    programs = (jax.jit(partial(repeated, each)) for each in (trial.kernel, trial.plain))
    return [partial(each.lower(*trial.arguments).compile(), *trial.arguments) for each in programs]


def _judged(trials: list[list[Callable[[], Array]]], is_timed: bool) -> Verdict:
    speeds = []
    for programs in trials:
        found, expected = (np.asarray(each(), np.float64) for each in programs)
        columns = expected.reshape(-1, expected.shape[-1])
        error = np.max(np.abs(found - expected) / np.sqrt(np.mean(columns**2, axis=0)))
        if not error <= TOLERANCE:
            return Verdict(False, f"the kernel is wrong here, by {error:.1e}")
        ours, theirs = np.min([[_time(each) for each in programs] for _ in range(ROUNDS)], axis=0)
        speeds.append(theirs / ours)
    if not is_timed:
        return Verdict(True, "the kernel is right here")
    speed = statistics.geometric_mean(speeds)
    return Verdict(speed >= 1, f"the kernel is {speed:.2f} times as fast here")


def _time(program: Callable[[], Array]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(program())
    return time.perf_counter() - start
