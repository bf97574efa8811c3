"""Saving an importance matrix while it is collected, so that a killed run loses little."""

import time
from collections.abc import Sequence
from pathlib import Path

from q7x2.calibration.imatrix import Imatrix
from q7x2.errors import OutputError, SourceError, warn
from q7x2.io.atomic import check_target
from q7x2.io.paths import StrPath
from q7x2.io.resume import CannotResumeError, ResumeStore

SAVE_EVERY = 60  # seconds
MOST_ROUND_CHUNKS = 128  # bounds the temporary files
_TOTALS = "resume"  # the sums so far, as an importance matrix in the file `OUTPUT.resume`


class Snapshots:
    """Saves unfinished totals every `seconds`, so that `output` only ever holds a finished run.

    Args:
        model: A fingerprint of the weights that are run. It is saved with the totals, beside the
            one that `collect_imatrix` makes of the tokens.
        inputs: The files that `output` must not replace.
    """

    def __init__(
        self,
        output: StrPath,
        model: str,
        seconds: float = SAVE_EVERY,
        *,
        resume: bool,
        overwrite: bool,
        inputs: Sequence[StrPath] = (),
    ) -> None:
        self._overwrite, self._model = overwrite or resume, model
        self._output = check_target(output, overwrite=self._overwrite, inputs=inputs)
        self._store = ResumeStore(self._output.parent, prefix=f"{self._output.name}.")
        self._totals = check_target(self._store.path(_TOTALS), overwrite=True, inputs=inputs)
        if self._totals.exists():
            self._check_totals()
        self._seconds, self._saved_at = seconds, time.monotonic()

    @property
    def round_size(self) -> int:
        """How many chunks go through the layers together. Totals can be saved only between rounds.

        It is one for each of the `seconds`, and not timed, so that a run can be repeated exactly.
        """
        return int(max(1, min(MOST_ROUND_CHUNKS, self._seconds)))

    def _check_totals(self) -> None:
        try:
            Imatrix.load(self._totals)
        except SourceError:
            raise OutputError(
                f"Progress is saved as {self._totals}, but another kind of file has that name. "
                "Move it."
            ) from None
        if not self._overwrite:
            raise OutputError(
                f"{self._totals} holds an unfinished run. Continue it with --resume, "
                "or start again with --overwrite."
            )

    def latest(self) -> Path | None:
        """The file to resume from: an unfinished run, or else a finished one to extend."""
        return next(filter(Path.exists, (self._totals, self._output)), None)

    def load(self, path: Path) -> Imatrix:
        """The totals in `path`, unless they are from other weights."""
        earlier = Imatrix.load(path)
        if "model" not in earlier.fingerprints:
            warn(
                f"{path} does not record the weights that it came from, and may not record the "
                "text. Resume it only if neither has changed."
            )
        elif earlier.fingerprints["model"] != self._model:
            raise CannotResumeError(
                f"Cannot resume from {path}: it was collected on other weights. Repeat its model, "
                "--quant and --lora, or start anew with --overwrite in place of --resume."
            )
        return earlier

    def update(self, imatrix: Imatrix) -> None:
        """Save the totals so far, if it is time to."""
        if time.monotonic() - self._saved_at >= self._seconds:
            imatrix.fingerprints["model"] = self._model
            with self._store.writing(_TOTALS) as stream:
                imatrix.save(stream)
            self._saved_at = time.monotonic()

    def finish(self, imatrix: Imatrix) -> None:
        """Write the output, and then delete the saved progress."""
        imatrix.fingerprints["model"] = self._model
        imatrix.save(self._output, overwrite=self._overwrite)
        self._totals.unlink(missing_ok=True)
