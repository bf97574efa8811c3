"""`dump`: running a prefill and some decode steps, and saving the activations that taps see."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from q7x2.arguments import as_list, checked_count
from q7x2.errors import ArgumentError
from q7x2.io.paths import StrPath
from q7x2.io.terminal import printable
from q7x2.models.cache import Cache, cached_names, init_cache, read_cached
from q7x2.models.checks import check_context, check_model, checked_prompt
from q7x2.models.forward import forward, step
from q7x2.models.model import Model
from q7x2.models.taps import Request, tap
from q7x2.reports.dumps import Entry, checked_folder, write_dump


def dump(
    model: Model,
    prompt: Sequence[int],
    folder: StrPath | None = None,
    *,
    taps: str | Iterable[str] = "*",
    steps: int | Sequence[int] | None = None,
    cache_dtype: Any = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> list[Path]:
    """Run a prompt and then some single-token steps, and save the activations as raw files.

    Compare two such dumps with `diff`. Each array has a JSON file beside it with its shape.

    Args:
        model: The model to run.
        prompt: Token ids `[T]`.
        folder: Where to write. By default, the folder that `Q7X2_DUMP_DIR` names.
        taps: Patterns of the values to save, as for `tap`. There are also `blk.N.cache.k` and `.v`,
            the keys and values that a step wrote to the cache.
        steps: How many steps follow the prompt, each fed the likeliest token; or the ids to feed.
            By default one does. An encoder has no steps.
        cache_dtype: The cache's storage, as for `init_cache`.
        overwrite: Replace a dump that the folder holds.
        quiet: Do not name each file on standard error.

    Returns:
        The arrays' files, in the order of computation.

    Example:
        ```python
        q7x2.dump(model, tokenizer.encode("Hello"), "dump-q4", taps="blk.*.output", steps=2)
        ```
    """
    target = checked_folder(folder, overwrite)
    check_model(model)
    patterns = tuple(as_list(taps))
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentError("taps must be one or more name patterns, such as 'blk.*.output'.")
    ids = checked_prompt(model, prompt).tolist()
    is_causal = all(mixer.causal for mixer in model.spec.attentions)
    steps = int(is_causal) if steps is None else steps
    is_forced = isinstance(steps, Sequence) or np.ndim(steps) > 0
    forced = checked_prompt(model, steps).tolist() if is_forced and np.size(steps) else []
    count = len(forced) if is_forced else checked_count("steps", steps, 0)
    check_context(model, len(ids) + count)
    if is_causal or count or cache_dtype is not None:  # `init_cache` refuses an encoder
        cache = init_cache(model, max_tokens=len(ids) + count, dtype=cache_dtype)
        arrays = _record(model, cache, patterns, ids, forced or [None] * count)
    else:
        arrays = _entries(tap(forward, *patterns)(model, np.array([ids]))[1], {}, 0, ids)

    entries = write_dump(target, arrays)
    paths = [target / entry.file_name for entry in entries]
    if not quiet:
        for entry, path in zip(entries, paths, strict=True):
            line = f"q7x2: dumped {entry.tap} {entry.dtype}{entry.shape} to {path}"
            print(printable(line), file=sys.stderr)
    return paths


def _record(
    model: Model,
    cache: Cache,
    patterns: tuple[str, ...],
    tokens: list[int],
    following: Sequence[int | None],
) -> Iterator[tuple[Entry, np.ndarray]]:
    """Run `tokens` and then a step for each of `following`, and yield every array that is wanted.

    A None in `following` stands for the likeliest token.
    """
    wants = Request(patterns).wants
    cached = {name: place for name, place in cached_names(model, cache).items() if wants(name)}
    # Cache contents are read after each step. `tap` would refuse a pattern that means only those.
    in_graph = [
        pattern
        for pattern in patterns
        if not ("cache" in pattern and any(map(Request((pattern,)).wants, cached)))
    ]
    run = tap(step, *in_graph) if in_graph else lambda *inputs: (step(*inputs), {})
    position = 0
    for forced in (*following, None):
        (logits, cache), taps = run(model, np.array([tokens]), cache)
        written = np.arange(position, position + len(tokens))
        stored = {name: read_cached(model, cache, *at, written) for name, at in cached.items()}
        yield from _entries(taps, stored, position, tokens, cache.dtype)
        position += len(tokens)
        tokens = [int(np.asarray(logits)[0, -1].argmax()) if forced is None else forced]


def _entries(
    taps: dict[str, Any],
    stored: dict[str, np.ndarray],
    position: int,
    tokens: list[int],
    storage: str = "",
) -> Iterator[tuple[Entry, np.ndarray]]:
    """One pass's taps, and then what it has `stored` in a cache of dtype `storage`."""
    arrays = {name: value[0] for name, value in jax.device_get(taps).items()} | stored
    for name, array in arrays.items():
        types = ("uint8", storage) if array.dtype == np.uint8 else ("float32", array.dtype.name)
        yield Entry(name, position, tokens, list(array.shape), *types), array
