"""What a batch would do with each job, and whether the disks can hold that. Nothing is written."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from q7x2.calibration.imatrix import Imatrix
from q7x2.conversion.batch import ledger
from q7x2.conversion.batch.inputs import Inputs, gather
from q7x2.conversion.batch.jobs import ImatrixJob, Job
from q7x2.conversion.convert import forecast
from q7x2.conversion.options import FormatRequest, Options
from q7x2.conversion.write import Conversion
from q7x2.errors import Error
from q7x2.io.hub import cache_folder
from q7x2.io.paths import StrPath
from q7x2.io.sources import open_headers

_FORMAT_KEYS = ("size", "plan", "pure", "tensor_types", "output_type", "embedding_type")


class Prospect(NamedTuple):
    """What would become of a job.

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


def prospect(job: Job, *, overwrite: bool, check_edits: bool) -> Prospect:
    """With `check_edits`, new metadata is tried out too, which is as slow as writing it."""
    record = ledger.read_record(job.path)
    try:
        inputs = gather(job, open_headers)
    except Error as error:
        return Prospect(job, "unknown", record, error=str(error))
    try:
        if inputs and inputs.made(record) and ledger.is_intact(job.path, record):
            return Prospect(job, "skip", record)
        if not overwrite:
            ledger.check_way(job.path, record, [job.mmproj.name] if job.mmproj else [])
        action = "relabel" if inputs and has_tensors(job, record, inputs) else "run"
        result = forecast_of(job) if action == "run" or check_edits else None
        return Prospect(job, action, record, result)
    except Error as error:
        return Prospect(job, "fail", record, error=str(error))


def has_tensors(job: Job, record: ledger.Record, inputs: Inputs) -> bool:
    """Whether the job's files are in place, with the tensors that it would make."""
    return record.get("tensors") == inputs.of_tensors and ledger.is_intact(job.path, record)


def forecast_of(job: Job) -> Conversion:
    """Raises what the conversion would raise, but before any download or collection."""
    if not isinstance(job.imatrix, ImatrixJob):
        options = options_of(job, job.path, job.imatrix)
        options.check_input_files()
        return forecast(job.source, options, options.load_imatrix())
    # An empty matrix leads to the same formats. A dry run lets it pass where entries are needed.
    return forecast(job.source, options_of(job, job.path, Imatrix(), dry_run=True), Imatrix())


def options_of(
    job: Job, path: Path, imatrix: Imatrix | Path | None, *, dry_run: bool = False
) -> Options:
    """The conversion that writes the job's model to `path`, and any mmproj beside that."""
    formats = {key: value for key, value in job.options.items() if key in _FORMAT_KEYS}
    others = {key: value for key, value in job.options.items() if key not in _FORMAT_KEYS}
    if job.mmproj is not None:
        others["mmproj"] = path.with_name(job.mmproj.name)
    return Options(
        path=path,
        formats=FormatRequest(job.quant, **formats),
        imatrix=imatrix,
        dry_run=dry_run,
        overwrite=True,
        progress=True,
        **others,
    )


def total_needs(prospects: Sequence[Prospect]) -> list[tuple[StrPath, int]]:
    """The most that the jobs add to each folder at one time. New files replace old ones."""
    grown: dict[Path, int] = {}
    peaks: dict[Path, int] = {}
    downloads: dict[tuple[str, object], int] = {}
    for job, action, record, result, _ in prospects:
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
