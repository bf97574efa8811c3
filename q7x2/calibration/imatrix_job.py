"""Collecting an importance matrix into a file, for `q7x2 imatrix` and for batches."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from q7x2.calibration.collection import Collector
from q7x2.calibration.imatrix import Imatrix
from q7x2.calibration.self_text import SELF, own_chunks
from q7x2.calibration.text import as_whole_texts, text_chunks
from q7x2.errors import OutputError, warn
from q7x2.inference.load import open_streamed
from q7x2.io.atomic import check_target
from q7x2.io.display import counted
from q7x2.io.gguf.rotations import check_unrotated
from q7x2.io.paths import StrPath
from q7x2.io.resume import CannotResumeError, SavedSteps, digest, fingerprint
from q7x2.io.sources import PEFT_CONFIG
from q7x2.source import Source

MOST_ROUND_CHUNKS = 128  # bounds the temporary files
_ANEW = "{} is from other inputs, so this run starts anew."
_TOTALS = "totals"  # the saved step: the sums so far, as an importance matrix


def write_imatrix_of(
    source: Source,
    output: StrPath,
    texts: Sequence[StrPath],
    ctx: int,
    chunks: int | None,
    resume: Literal["no", "yes", "if possible"],
    *,
    parse_special: bool = False,
    process_output: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    save_every: float = 60,
    **settings: Any,
) -> Imatrix:
    """Write `output` once the run is finished. Until then, totals are saved every few seconds.

    Args:
        texts: Files, or `SELF` alone, for which the model writes the text from `seed`.
        resume: Whether to continue an unfinished run, or else to extend a finished one.
        settings: For `open_streamed`.
    """
    check_unrotated(source.container, "An imatrix")
    overwrite, inputs = overwrite or resume != "no", [*texts, *source.files]
    output = check_target(output, overwrite=overwrite, inputs=inputs, suffix=".gguf")
    is_own = list(texts) == [SELF]
    if not is_own:  # before any download
        ids = text_chunks(source.tokenizer, texts, ctx, chunks, parse_special=parse_special)
    model = open_streamed(source, scratch=output.parent, **settings)
    weights = _weights_fingerprint(source.fetched, settings.get("quant"))
    with SavedSteps(output, "imatrix") as saved:
        if saved.has(_TOTALS) and not overwrite:
            raise OutputError(
                f"{saved.folder} holds an unfinished run. Continue it with --resume, "
                "or start again with --overwrite."
            )
        earlier = _earlier(saved, output, weights, resume)
        if is_own:
            ids = own_chunks(model, source.tokenizer, chunks, ctx, seed, progress=True)
        if model.spec.pooling is not None:
            ids = as_whole_texts(source.tokenizer, ids, ids.shape[1])[:, 0]
        begin = partial(Collector, model, ids, [Path(text).name for text in texts], process_output)
        collector, saved_at = _continuing(begin, earlier, resume), time.monotonic()

        def save(totals: Imatrix) -> None:
            nonlocal saved_at
            if time.monotonic() - saved_at >= save_every:
                source.fetched.check_unchanged()
                totals.fingerprints["model"] = weights
                with saved.writing(_TOTALS) as stream:
                    totals.save(stream)
                saved_at = time.monotonic()

        # A round has a chunk for each second, and is not timed, so that a run can be repeated.
        imatrix = collector.run(
            save, int(max(1, min(MOST_ROUND_CHUNKS, save_every))), progress=True
        )
        source.fetched.check_unchanged()
        imatrix.fingerprints["model"] = weights
        imatrix.save(output, overwrite=overwrite)
    return imatrix


def _weights_fingerprint(source: Source, recipe: str | None) -> str:
    """Files keep this, so its layout must stay."""
    files, lora = list(source.container.files), source.lora
    if lora is not None:
        files += [*lora.files, *([lora.folder / PEFT_CONFIG] if lora.folder else [])]
    config = source.container.metadata if source.container.folder else None  # a GGUF holds its own
    return fingerprint([list(map(digest, files)), config, (recipe or "").upper()], sort_keys=True)


def _earlier(
    saved: SavedSteps, output: Path, weights: str, resume: str
) -> tuple[Imatrix, Path] | None:
    """The totals to go on from, and where they are: in an unfinished run, or else in `output`."""
    path, place = (saved.path(_TOTALS), saved.folder) if saved.has(_TOTALS) else (output, output)
    if resume == "no" or not path.exists():
        if resume == "yes":
            warn("There is nothing to resume, so this run starts at the first chunk.")
        return None
    totals = Imatrix.load(path)
    if "model" not in totals.fingerprints:
        warn(
            f"{place} does not record the weights that it came from, and may not record the "
            "text. Resume it only if neither has changed."
        )
    elif totals.fingerprints["model"] != weights:
        if resume == "yes":
            raise CannotResumeError(
                f"Cannot resume from {place}: it was collected on other weights. Repeat its model, "
                "--quant and --lora, or start anew with --overwrite in place of --resume."
            )
        warn(_ANEW.format(place))
        return None
    return totals, place


def _continuing(
    begin: Callable[..., Collector], earlier: tuple[Imatrix, Path] | None, resume: str
) -> Collector:
    if earlier is None:
        return begin()
    totals, place = earlier
    try:
        collector = begin(totals)
    except CannotResumeError:  # its text is another
        if resume == "yes":
            raise
        warn(_ANEW.format(place))
        return begin()
    warn(f"Resuming from {place}, after {counted(totals.chunk_count, 'chunk')}.")
    return collector
