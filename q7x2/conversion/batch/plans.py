"""What a batch would do with each job, and whether the disks can hold that. Nothing is written."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh

from q7x2.calibration.imatrix import Imatrix
from q7x2.conversion.batch import ledger
from q7x2.conversion.batch.inputs import JobInputs, gather
from q7x2.conversion.batch.jobs import ImatrixJob, Job
from q7x2.conversion.batch.kept import kept_folder
from q7x2.conversion.calibrate import survey_folder
from q7x2.conversion.convert import forecast
from q7x2.conversion.estimate import kept_bytes, survey_bytes
from q7x2.conversion.inputs import Inputs, read_inputs
from q7x2.conversion.options import Options
from q7x2.conversion.timing import SHARED, stage_seconds
from q7x2.conversion.write import Conversion
from q7x2.errors import Error
from q7x2.io.hub import cache_folder
from q7x2.io.paths import StrPath
from q7x2.source import Source, open_source


class Shared(NamedTuple):
    """A survey: its `folder`, its `size`, how much of that is `kept` already, and its `seconds`."""

    folder: Path
    size: int
    kept: int
    seconds: float


class JobPlan(NamedTuple):
    """Whether a job will be skipped, relabelled, run or fail.

    Attributes:
        action: `skip`, `relabel` (write the same tensors with new metadata), `run` or `fail`. It
            is `unknown` if the job's inputs do not open, since an earlier job may write them.
        record: That of the job's files, if they exist.
        result: What the conversion would write and need, if it would run.
        shared: What it would share with other jobs.
    """

    job: Job
    action: str
    record: ledger.Record
    result: Conversion | None = None
    error: str | None = None
    shared: Shared | None = None


def plan_job(job: Job, *, overwrite: bool, is_dry_run: bool, mesh: Mesh | None = None) -> JobPlan:
    """A dry run also estimates the time, and tries out new metadata, which is slow."""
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
        if action != "run" and not is_dry_run:
            return JobPlan(job, action, record)
        result = forecast(foreseen := _foreseen_inputs(job, source))
        stages = stage_seconds(foreseen, result, mesh) if is_dry_run and action == "run" else {}
        seconds = sum(stages.get(label, 0) for label in SHARED)
        shared = None
        if folder := kept_folder(job):
            own = survey_folder(folder, foreseen.options)
            shared = Shared(own, survey_bytes(foreseen), kept_bytes(foreseen, folder), seconds)
        return JobPlan(
            job, action, record, replace(result, seconds=sum(stages.values())), None, shared
        )
    except Error as error:
        return JobPlan(job, "fail", record, error=str(error))


def has_tensors(job: Job, record: ledger.Record, inputs: JobInputs) -> bool:
    """Whether the job's files are in place, with the tensors that it would make."""
    return inputs.made_tensors(record) and ledger.is_intact(job.path, record)


def forecast_of(job: Job, source: Source) -> Conversion:
    """Raises what the conversion would raise, but before any download or collection."""
    return forecast(_foreseen_inputs(job, source))


def _foreseen_inputs(job: Job, source: Source) -> Inputs:
    options = options_of(job, source, job.path, None)
    if isinstance(job.imatrix, ImatrixJob):
        # An empty matrix leads to the same formats. A dry run lets it pass without entries.
        options = replace(options, imatrix=Imatrix(), dry_run=True)
    else:
        options = replace(options, imatrix=job.imatrix)
    options.check_input_files()
    return read_inputs(source, options, options.load_imatrix(), download=False)


def options_of(job: Job, source: Source, path: Path, imatrix: Path | None) -> Options:
    """The conversion that writes the job's model to `path`, and any mmproj beside that."""
    own: Any = job.options | {
        "quant": job.quant,
        "mmproj": job.mmproj and path.with_name(job.mmproj.name),
    }
    return Options(source=source, path=path, imatrix=imatrix, overwrite=True, progress=True, **own)


def job_seconds(plans: Sequence[JobPlan]) -> list[float]:
    """Each job's time. The first to need a calibration pays for it, unless it is kept already."""
    seconds, seen = [], set()
    for plan in plans:
        seconds.append((plan.result.seconds or 0.0) if plan.result else 0.0)
        if plan.action == "run" and (shared := plan.shared):
            if shared.folder in seen or 0 < shared.size == shared.kept:
                seconds[-1] -= shared.seconds
            seen.add(shared.folder)
    return seconds


def total_needs(plans: Sequence[JobPlan]) -> list[tuple[StrPath, int]]:
    """The most that the jobs add to each folder at one time. New files replace old ones."""
    grown: dict[Path, int] = {}
    peaks: dict[Path, int] = {}
    downloads: dict[tuple[str, object], int] = {}
    surveys = set()
    for job, action, record, result, _, shared in plans:
        if action not in ("run", "relabel"):
            continue
        names, folder = [entry["name"] for entry in record.get("files", ())], job.path.parent
        old = sum(file.stat().st_size for file in ledger.existing_files(job.path, names))
        new = while_running = old
        if action == "run" and result is not None:
            new = result.size + (result.mmproj.size if result.mmproj else 0)
            while_running, downloads[job.model] = result.disk_space or new, result.download or 0
            if shared:  # its survey and its rounded matrices stay
                known = shared.size if shared.folder in surveys else shared.kept
                new += result.size * bool(shared.size) + shared.size - known
                while_running -= known
                surveys.add(shared.folder)
        peaks[folder] = max(peaks.get(folder, 0), grown.get(folder, 0) + while_running)
        grown[folder] = grown.get(folder, 0) + new - old
    download = sum(downloads.values())
    return [*peaks.items(), *([(cache_folder(), download)] if download else [])]
