"""Where a batch keeps a calibration, for the jobs that share it and for those added later."""

import os
from contextlib import suppress
from pathlib import Path

import jax

from q7x2.calibration.self_text import SELF
from q7x2.conversion.batch import ledger
from q7x2.conversion.batch.jobs import Job
from q7x2.io.resume import fingerprint

_SETTINGS = ("lora", "calibrate", "chunks", "seed", "text_only")


def kept_folder(job: Job) -> Path | None:
    """The job's folder of steps, if it runs the model. Its name follows from the settings alone.

    So when the model's or the text's content changes, the old steps are found, and are deleted.
    """
    if not (job.options.keys() & {"calibrate", "size"}):
        return None

    def relative(path: str) -> str:
        with suppress(ValueError):  # Windows has no relative path to another drive
            return path if "://" in path else os.path.relpath(path, job.path.parent)
        return path

    options = {"calibrate": [SELF] * (job.imatrix is None), **job.options_with(relative)}
    # The default count of chunks depends on the backend.
    settings = [
        jax.default_backend(),
        relative(job.source),
        *(options.get(key) or None for key in _SETTINGS),
    ]
    return calibrations(job.path.parent) / fingerprint(settings)[:16]


def calibrations(output_dir: Path) -> Path:
    return output_dir / ledger.FOLDER / "calibration"
