"""Refusing a job file in which one job would destroy what another reads."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from q7x2.calibration.self_text import SELF
from q7x2.conversion.batch import ledger
from q7x2.conversion.batch.jobs import ImatrixJob, Job
from q7x2.errors import Error, OutputError
from q7x2.io.atomic import check_target
from q7x2.io.sources import locate

_NAMED_FILES = {"lora": "the adapter", "plan": "the plan", "chat_template": "the template"}


def check_inputs_are_kept(jobs: Sequence[Job]) -> None:
    """Refuse an output that is also an input, unless a later job is meant to read it.

    That is so if the job that writes it comes first, and no stranger's file is in its place.
    """
    writers: dict[str, tuple[int, Path]] = {}
    existing_files = partial(ledger.existing_files, shards=cache(ledger.shards_in))  # listed once
    for number, job in enumerate(jobs):
        for path in _outputs(job):
            for file in (path, *existing_files(path)):
                writers.setdefault(_key(file), (number, path))
        if job.mmproj is not None:  # it is in the record of the job's model
            writers.setdefault(_key(job.mmproj), (number, job.path))
        if (card := job.release.card) is not None:  # it is written after all the jobs
            writers.setdefault(_key(card), (len(jobs), card))
    for number, job in enumerate(jobs):
        for role, file in inputs_of(job, existing_files):
            if (found := writers.get(_key(file))) is None:
                continue
            writer, path = found
            record = ledger.read_record(path)
            existing = existing_files(path, [file.name])
            is_stranger = any(not ledger.is_own(f, record) for f in existing)
            if writer >= number or is_stranger:
                maker = "A card" if writer == len(jobs) else f"The job {jobs[writer].name}"
                raise OutputError(
                    f"{maker} would replace {file}, which is {role} of the job {job.name}. "
                    "Give the first another name, label or output_dir."
                )
    folders = list(dict.fromkeys(folder for job in jobs for folder in _folders(job)))
    for path, file in dict.fromkeys(pair for job in jobs for pair in _side_outputs(job)):
        if file.exists() and not ledger.is_own(file, ledger.read_record(path)):
            check_target(file, overwrite=True, inputs=folders)


def _side_outputs(job: Job) -> list[tuple[Path, Path]]:
    """The outputs that need not be named as GGUF, each after the output whose record has it."""
    card = job.release.card
    pairs = (job.path, job.mmproj), (card, card), (card, job.release.plot)
    return [(path, file) for path, file in pairs if path and file]


def _folders(job: Job) -> list[Path]:
    """The local folders of the source and the adapter, which may be named by a file in them."""
    paths = [Path(each) for each in job.model if each and "://" not in each]
    return [path.parent if path.suffix in (".safetensors", ".json") else path for path in paths]


def _outputs(job: Job) -> list[Path]:
    return [job.path, job.imatrix.path] if isinstance(job.imatrix, ImatrixJob) else [job.path]


def inputs_of(
    job: Job, existing_files: Callable[[Path], list[Path]] = ledger.existing_files
) -> Iterator[tuple[str, Path]]:
    """The local files that a job reads, each after what it is to the job."""
    if "://" not in job.source:
        source = Path(job.source)
        with suppress(Error):  # that fails this job alone, unless an earlier one writes the source
            source = locate(source)
        for file in (source, *existing_files(ledger.unsplit(source))):
            yield "the source", file
    texts = [Path(text) for text in job.options.get("calibrate", ()) if text != SELF]
    if isinstance(job.imatrix, ImatrixJob):
        texts += job.imatrix.text
    elif job.imatrix:
        yield "the imatrix", job.imatrix
    for text in (*texts, *job.release.texts):
        yield "a text", text
    for key, role in _NAMED_FILES.items():
        if key in job.options and "://" not in job.options[key]:
            yield role, Path(job.options[key])


def _key(path: Path) -> str:
    """Equal for a model's shards, for links to them, and for names that differ only in case."""
    return str(ledger.unsplit(Path(os.path.realpath(path)))).casefold()
