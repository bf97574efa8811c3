"""What a batch would do with each job, and whether the disks can hold that. Nothing is written."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from q7x2.calibration.imatrix import Imatrix
from q7x2.conversion.batch import ledger
from q7x2.conversion.batch.inputs import JobInputs, gather
from q7x2.conversion.batch.jobs import ImatrixJob, Job
from q7x2.conversion.convert import forecast
from q7x2.conversion.inputs import read_inputs
from q7x2.conversion.options import Options
from q7x2.conversion.write import Conversion
from q7x2.errors import Error
from q7x2.io.hub import cache_folder
from q7x2.io.paths import StrPath
from q7x2.source import Source, open_source


class JobPlan(NamedTuple):
    """Whether a job will be skipped, relabelled, run or fail.

    Attributes:
        action: `skip`, `relabel` (write the same tensors with new metadata), `run` or `fail`. It
            is `unknown` if the job's inputs do not open, since an earlier job may write them.
        record: That of the job's files, if they exist.
        result: What the conversion would write and need, if it would run.
    """

    job: Job
    action: str
    record: ledger.Record
    result: Conversion | None = None
    error: str | None = None


def plan_job(job: Job, *, overwrite: bool, check_edits: bool) -> JobPlan:
    """With `check_edits`, new metadata is tried out too, which is as slow as writing it."""
    record = ledger.read_record(job.path)
    try:
        source = open_source(*job.model, quiet=True)
        inputs = None if source.remote_bytes else gather(job, source)
    except Error as error:
        return JobPlan(job, "unknown", record, error=str(error))
    try:
        if inputs and inputs.made(record) and ledger.is_intact(job.path, record):
            return JobPlan(job, "skip", record)
        if not overwrite:
            ledger.check_way(job.path, record, [job.mmproj.name] if job.mmproj else [])
        action = "relabel" if inputs and has_tensors(job, record, inputs) else "run"
        result = forecast_of(job, source) if action == "run" or check_edits else None
        return JobPlan(job, action, record, result)
    except Error as error:
        return JobPlan(job, "fail", record, error=str(error))


def has_tensors(job: Job, record: ledger.Record, inputs: JobInputs) -> bool:
    """Whether the job's files are in place, with the tensors that it would make."""
    return inputs.made_tensors(record) and ledger.is_intact(job.path, record)


def forecast_of(job: Job, source: Source) -> Conversion:
    """Raises what the conversion would raise, but before any download or collection."""
    options = options_of(job, source, job.path, None)
    if isinstance(job.imatrix, ImatrixJob):
        # An empty matrix leads to the same formats. A dry run lets it pass without entries.
        options = replace(options, imatrix=Imatrix(), dry_run=True)
    else:
        options = replace(options, imatrix=job.imatrix)
    options.check_input_files()
    return forecast(read_inputs(source, options, options.load_imatrix(), download=False))


def options_of(job: Job, source: Source, path: Path, imatrix: Path | None) -> Options:
    """The conversion that writes the job's model to `path`, and any mmproj beside that."""
    own: Any = job.options | {
        "quant": job.quant,
        "mmproj": job.mmproj and path.with_name(job.mmproj.name),
    }
    return Options(source=source, path=path, imatrix=imatrix, overwrite=True, progress=True, **own)


def total_needs(plans: Sequence[JobPlan]) -> list[tuple[StrPath, int]]:
    """The most that the jobs add to each folder at one time. New files replace old ones."""
    grown: dict[Path, int] = {}
    peaks: dict[Path, int] = {}
    downloads: dict[tuple[str, object], int] = {}
    for job, action, record, result, _ in plans:
        if action not in ("run", "relabel"):
            continue
        names, folder = [entry["name"] for entry in record.get("files", ())], job.path.parent
        old = sum(file.stat().st_size for file in ledger.existing_files(job.path, names))
        new = while_running = old
        if action == "run" and result is not None:
            new = result.size + (result.mmproj.size if result.mmproj else 0)
            while_running, downloads[job.model] = result.disk_space or new, result.download or 0
        peaks[folder] = max(peaks.get(folder, 0), grown.get(folder, 0) + while_running)
        grown[folder] = grown.get(folder, 0) + new - old
    download = sum(downloads.values())
    return [*peaks.items(), *([(cache_folder(), download)] if download else [])]
