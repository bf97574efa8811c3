"""Whether a kernel may run on this kind of device: it must be right, and no slower than XLA."""

import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from q7x2.caches import cache_folder
from q7x2.errors import ArgumentError

VARIABLE = "Q7X2_KERNELS"
TOLERANCE = 0.05  # of a column's RMS, for its worst element; bfloat16's rounding gives a third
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
    versions = (
        device.client.platform_version,
        jax.__version__,
        _source(Path(str(kernel.__file__)).parent),
    )
    facts = device.device_kind, versions, name
    folder = cache_folder("kernels")
    path = folder and folder / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, TypeError):  # a damaged file only means another trial
        if path:
            return Verdict(*json.loads(path.read_bytes()))
    try:
        with jax.default_device(device):
            found = _judged(trials(kernel))
    except Exception as error:  # not stored, as the cause may pass: a full device, a lost package
        first_line = str(error).strip().partition("\n")[0]
        return Verdict(False, f"the kernel failed with {type(error).__name__}: {first_line:.200}")
    with suppress(OSError):
        if path:
            path.write_text(json.dumps(found), encoding="utf-8")
    return found


@cache
def _source(folder: Path) -> bytes:
    """A digest of the kernels' code, so that a changed kernel is tried again."""
    files = sorted(folder.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _judged(trials: Iterable[Trial]) -> Verdict:
    seconds = np.zeros(2)
    for *functions, arguments in trials:
        programs = [_repeated(function) for function in functions]
        found, expected = (np.asarray(each(*arguments), np.float64) for each in programs)
        columns = expected.reshape(-1, expected.shape[-1])
        error = np.max(np.abs(found - expected) / np.sqrt(np.mean(columns**2, axis=0)))
        if not error <= TOLERANCE:
            return Verdict(False, f"the kernel is wrong here, by {error:.1e}")
        seconds += np.min([[_time(each, arguments) for each in programs] for _ in range(ROUNDS)], 0)
    ours, theirs = seconds
    return Verdict(bool(ours <= theirs), f"the kernel is {theirs / ours:.2f} times as fast here")


def _repeated(function: Callable[..., Array]) -> Callable[..., Array]:
    """The results of many calls, each on another of the first argument's slices."""
    return jax.jit(lambda inputs, *rest: lax.map(lambda x: function(x, *rest), inputs))


def _time(program: Callable[..., Array], arguments: tuple) -> float:
    start = time.perf_counter()
    jax.block_until_ready(program(*arguments))
    return time.perf_counter() - start
