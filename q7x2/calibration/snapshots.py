"""Saving a long collection as it goes, so that a kill loses little of it."""

import time
from collections.abc import Iterable
from pathlib import Path

from q7x2.calibration.imatrix import Imatrix
from q7x2.errors import OutputError
from q7x2.io.atomic import check_target
from q7x2.io.paths import StrPath


class Snapshots:
    """Keeps unfinished totals in `OUT.resume`, so that `OUT` only ever holds a finished run."""

    def __init__(
        self,
        output: StrPath,
        seconds: float,
        *,
        resume: bool,
        overwrite: bool,
        inputs: Iterable[StrPath],
    ) -> None:
        inputs = tuple(inputs)
        self._overwrite = overwrite or resume
        self._output = check_target(output, overwrite=self._overwrite, inputs=inputs)
        self._path = check_target(f"{self._output}.resume", overwrite=True, inputs=inputs)
        if self._path.exists() and not self._overwrite:
            raise OutputError(
                f"{self._path} holds an unfinished run. Continue it with --resume, "
                "or start again with --overwrite."
            )
        self._seconds, self._saved_at = seconds, time.monotonic()

    def latest(self) -> Path | None:
        """The unfinished run if there is one, or else a finished one to extend."""
        return next(filter(Path.exists, (self._path, self._output)), None)

    def update(self, imatrix: Imatrix) -> None:
        if time.monotonic() - self._saved_at >= self._seconds:
            imatrix.save(self._path)
            self._saved_at = time.monotonic()

    def finish(self, imatrix: Imatrix) -> None:
        imatrix.save(self._output, overwrite=self._overwrite)
        self._path.unlink(missing_ok=True)
