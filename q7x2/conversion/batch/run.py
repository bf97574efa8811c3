"""Running the jobs of a job file, and writing the manifest, which lists each job's state."""

import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh

import q7x2
from q7x2.calibration.imatrix_job import write_imatrix_of
from q7x2.conversion import convert
from q7x2.conversion.batch import ledger, release
from q7x2.conversion.batch.conflicts import check_inputs_are_kept, inputs_of
from q7x2.conversion.batch.imatrix_use import used_imatrix
from q7x2.conversion.batch.inputs import MANIFEST_SUFFIX, JobInputs, gather
from q7x2.conversion.batch.jobs import ImatrixJob, Job
from q7x2.conversion.batch.kept import kept_folder
from q7x2.conversion.batch.ledger import Record
from q7x2.conversion.batch.plans import forecast_of, has_tensors, options_of
from q7x2.conversion.contents import in_newer_layout
from q7x2.conversion.estimate import check_room
from q7x2.conversion.inputs import read_inputs
from q7x2.conversion.metadata import overridden
from q7x2.conversion.mmproj import mmproj_keys
from q7x2.conversion.plan import MAKING_KEYS, Plan
from q7x2.conversion.sizes import byte_budget
from q7x2.conversion.write import plan_files, write_files
from q7x2.errors import Error, OutputError, SourceError, warn
from q7x2.io.atomic import atomic_write
from q7x2.io.checkpoint import open_checkpoint
from q7x2.io.paths import without_folder
from q7x2.io.resume import fingerprint
from q7x2.io.text import json_bytes, read_json
from q7x2.source import Source, open_source

MANIFEST_VERSION = 1
# A manifest that is not quick to write is due again after this many times as long as it took.
_QUICK_SECONDS, _MANIFEST_PAUSE = 0.05, 10
_FOLDERS = re.compile(
    r"""(?<![^\s'"(])(/|[A-Za-z]:\\)([^\s/\\]+[/\\])+"""
)  # of a path in a message
# What the manifest copies from a job's record.
_FACTS = ("size", "bits_per_weight", "formats", "fallbacks", "seconds", "q7x2_version", "error")
_OF_THE_FILES = ("check", "replacing")  # what a record loses when its files get new metadata


class Outcome(NamedTuple):
    """How a job ended. `status` is `done`, `skipped` or `failed`."""

    job: Job
    status: str
    record: Record


class BatchRun:
    """Runs jobs one by one. Any number of processes may do so on the same job file."""

    def __init__(
        self,
        jobs: Sequence[Job],
        job_file: Path,
        *,
        overwrite: bool = False,
        mesh: Mesh | None = None,
    ) -> None:
        self.jobs, self._overwrite, self._mesh = jobs, overwrite, mesh
        self.manifest = job_file.absolute().with_name(job_file.stem + MANIFEST_SUFFIX)
        self._failed_imatrices: dict[ImatrixJob, Error] = {}
        self._manifest_due = 0.0
        check_inputs_are_kept(jobs)
        release.check_can_release(jobs, overwrite=overwrite)

    def shard(self, number: int, count: int) -> Sequence[Job]:
        """Part `number` of the jobs, when they are cut into `count` parts.

        A part holds consecutive jobs, so that few parts need the same model. Part 0 is part
        `count`, so that job arrays can count from 0 or from 1.
        """
        index, total = (number - 1) % count, len(self.jobs)
        return self.jobs[total * index // count : total * (index + 1) // count]

    def run(self, job: Job, on_start: Callable[[bool], object] = lambda _: None) -> Outcome:
        """Run a job unless it is done already.

        `on_start` is called only if there is work to do, and is told if that is only new metadata.
        No failure is raised, not even an unforeseen one, because other jobs may still succeed.
        """
        try:
            record, is_new = self._convert(job, on_start)
            if job.release.check:
                record = release.checked(job, record)
        except Exception as error:
            cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            failure = {"settings": _job_fingerprint(job), "error": cause}
            self._note_failure(job, failure | {"error": self._without_folders(cause, job)})
            return Outcome(job, "failed", failure)
        if "failure" in record:  # an earlier attempt failed, but its cause is gone
            self._note_failure(job, None)
        return Outcome(job, "done" if is_new else "skipped", record)

    def release(self, jobs: Sequence[Job]) -> Iterator[str]:
        """Score those of `jobs` that are complete, and write the cards that they complete.

        Yields a message for each model whose scores or card could not be made.
        """
        groups, own = defaultdict(list), {job.path for job in jobs}
        for job in self.jobs:
            groups[job.model, job.release].append(job)
        for key in dict.fromkeys((job.model, job.release) for job in jobs):
            try:
                self._release(groups[key], own)
            except Error as error:
                yield f"{key[1].name}: {error}"

    def _release(self, members: Sequence[Job], own: set[Path]) -> None:
        def complete() -> dict[Path, Record]:
            states = {job.path: self._state(job) for job in members}
            return {
                path: record for path, (status, record) in states.items() if status == "complete"
            }

        card = members[0].release.card
        if not (card or members[0].release.texts):
            return
        records = complete()
        finished = [job for job in members if job.path in own and job.path in records]
        if unscored := [job for job in finished if not release.is_scored(job, records[job.path])]:
            release.score(unscored)
        if card is None:
            return
        records = complete()  # another shard may have added to them meanwhile
        if all(
            job.path in records and release.is_scored(job, records[job.path]) for job in members
        ):
            release.write_card(records, members, overwrite=self._overwrite)
        else:
            warn(f"{card} is written once all its jobs are complete.")

    def evaluation(self, job: Job) -> Record | None:
        """The scores of a complete job, if it asks for any and they are up to date."""
        record = self._state(job)[1] if job.release.texts else {}
        return (
            record["evaluation"]
            if "evaluation" in record and release.is_scored(job, record)
            else None
        )

    def update_manifest(self, outcome: Outcome) -> None:
        """Write the manifest after a job, unless that would make a long batch's time quadratic."""
        if outcome.status != "skipped" and time.monotonic() >= self._manifest_due:
            self.write_manifest()

    def write_manifest(self) -> None:
        """Write the state of every job, whichever process ran it."""
        with ledger.locked(self.manifest):
            start = time.monotonic()
            entries = [self._manifest_entry(job) for job in self.jobs]
            content = {"format_version": MANIFEST_VERSION, "jobs": entries}
            may_replace = self._overwrite or _is_manifest(self.manifest)
            with atomic_write(self.manifest, overwrite=may_replace) as stream:
                stream.write(json_bytes(content))
        seconds = time.monotonic() - start
        self._manifest_due = start + seconds * _MANIFEST_PAUSE * (seconds > _QUICK_SECONDS)

    def _convert(self, job: Job, on_start: Callable[[bool], object]) -> tuple[Record, bool]:
        if (source := open_source(*job.model)).remote_bytes:
            forecast_of(job, source)
        inputs = gather(job, source := source.fetched)
        ledger.migrate(job.path, inputs.former)
        if isinstance(job.imatrix, ImatrixJob):
            ledger.migrate(job.imatrix.path, inputs.former)

        def make(path: Path) -> Record:
            old = ledger.read_record(job.path)
            on_start(keeps_tensors := has_tensors(job, old, inputs))
            if keeps_tensors:
                return _relabel(job, source, path, old)
            return self._make(job, source, path, inputs) | {"tensors": inputs.of_tensors}

        companions = [job.mmproj.name] if job.mmproj else []
        record, is_new = ledger.produce(
            job.path, inputs.everything, make, overwrite=self._overwrite, companions=companions
        )
        facts = {
            "settings": _job_fingerprint(job),
            "sources": inputs.sources,
            "tensors": inputs.of_tensors,
            "used_imatrix": used_imatrix(job, record),
        }
        if not facts.items() <= record.items():
            record = ledger.amend_record(job.path, **facts)
        return record, is_new

    def _make(self, job: Job, source: Source, path: Path, inputs: JobInputs) -> Record:
        imatrix = job.imatrix
        if isinstance(imatrix, ImatrixJob):
            forecast_of(job, source)  # so that a job which must fail collects nothing first
            imatrix = self._collect_imatrix(source, imatrix, inputs.model_and_text)
        start = time.monotonic()
        options = replace(options_of(job, source, path, imatrix), mesh=self._mesh)
        facts: Record = convert.run(options, kept_folder(job)).to_dict()
        if tower := facts.pop("mmproj", None):
            facts["files"] += tower["files"]
        seconds = round(time.monotonic() - start, 1)
        return facts | {"seconds": seconds, "q7x2_version": q7x2.__version__}

    def _collect_imatrix(self, source: Source, job: ImatrixJob, inputs: object) -> Path:
        """Make the imatrix once for all the jobs that share it. If that fails, they all fail."""

        def make(path: Path) -> Record:
            flags: dict[str, Any] = dict.fromkeys(job.flags, True)
            write_imatrix_of(source, path, job.text, job.ctx, job.chunks, "if possible", **flags)
            return {"files": [path]}

        if job in self._failed_imatrices:
            raise self._failed_imatrices[job]
        try:
            ledger.produce(job.path, inputs, make, overwrite=self._overwrite)
        except Error as error:
            # Keep a copy, because the error's traceback would keep the model in memory.
            self._failed_imatrices[job] = type(error)(str(error))
            raise
        return job.path

    def _note_failure(self, job: Job, failure: Record | None) -> None:
        with suppress(OutputError):  # the job may have failed because this folder is unwritable
            ledger.amend_record(job.path, failure=failure)

    def _state(self, job: Job) -> tuple[str, Record]:
        """A job's status in the manifest, and what is recorded of it."""
        record, settings = ledger.read_record(job.path), _job_fingerprint(job)
        if (record.get("failure") or {}).get("settings") == settings:
            return "failed", record["failure"]
        if record.get("settings") == settings and ledger.is_intact(job.path, record):
            return "complete", record
        return "pending", {}

    def _manifest_entry(self, job: Job) -> Record:
        status, record = self._state(job)
        facts = {key: record[key] for key in _FACTS if key in record}
        if job.release.check and "check" in record:
            facts["checked"] = True
        if "used_imatrix" in record:
            facts["used_imatrix"] = record["used_imatrix"]
        if scores := self.evaluation(job):
            facts["evaluation"] = scores
        files = [
            {
                "path": self._relative(job.path.parent / file["name"]),
                "size": file["size"],
                "sha256": file["sha256"],
            }
            for file in record.get("files", ())
        ]
        imatrix = job.imatrix.path if isinstance(job.imatrix, ImatrixJob) else job.imatrix
        if isinstance(job.imatrix, ImatrixJob) and record.get("used_imatrix") is False:
            imatrix = None
        return {
            "name": job.name,
            "status": status,
            "source": job.source if "://" in job.source else self._input_name(job.source),
            "quant": job.quant,
            "imatrix": imatrix and self._input_name(imatrix),
            "options": job.options_with(self._input_name),
            "files": files,
        } | facts

    def _relative(self, path: Path | str) -> str:
        with suppress(ValueError):  # Windows has no relative path to another drive
            path = os.path.relpath(path, self.manifest.parent.resolve())
        return Path(path).as_posix()

    def _input_name(self, path: Path | str) -> str:
        """A manifest may be published, so an input outside its folder goes by its name alone."""
        return without_folder(self._relative(path))

    def _without_folders(self, message: str, job: Job) -> str:
        """Likewise for the paths in a message. Those that are known may hold spaces."""
        paths = [self.manifest.resolve(), job.path, *(path for _, path in inputs_of(job))]
        for folder in sorted({path.parent for path in paths if path.parent.name}, reverse=True):
            message = message.replace(f"{folder}{os.sep}", "")
        return _FOLDERS.sub("", message)


def _relabel(job: Job, source: Source, path: Path, old: Record) -> Record:
    """Write to `path` what `convert` would, with the tensors that the job's files have."""
    start, files = time.monotonic(), [job.path.with_name(entry["name"]) for entry in old["files"]]
    options = options_of(job, source, path, None)
    inputs, model = read_inputs(source, options, None, download=True), open_checkpoint(files[0])
    contents = in_newer_layout(inputs.contents, source, model.tensors)
    new_keys, old_keys = contents.metadata, model.container.typed_metadata
    kept = {k: x for k, x in new_keys.items() if k in old_keys or not k.startswith(MAKING_KEYS)}
    made = {key: value for key, value in old_keys.items() if key.startswith(MAKING_KEYS)}
    plan = Plan(options, overridden(kept | made, options.edits, contents.notes), model.tensors, {})
    source.note(*contents.notes)
    shards, tensors = plan.shards(), dict(model.tensors)
    size, weights = sum(x.size for x in shards), sum(math.prod(x.shape) for x in tensors.values())
    if options.size and (excess := size - byte_budget(options.size, weights)) > 0:
        warn(
            f"With its new metadata, {path.name} is {excess:,} bytes over {options.size}. "
            "Delete it to have its formats chosen again."
        )
    if inputs.tower is not None and options.mmproj is not None:  # which is the last file
        tower = open_checkpoint(files[-1]).tensors
        keys = mmproj_keys(inputs.tower, plan.metadata, options.recipe)
        shards, tensors = shards + plan_files(options.mmproj, keys, tower), tensors | tower
    check_room((shard.path, shard.size) for shard in shards)
    write_files(shards, tensors, True, [*inputs.files, *files], True, source)
    facts = {key: value for key, value in old.items() if key not in _OF_THE_FILES}
    seconds = round(time.monotonic() - start, 1)
    return facts | {"files": [shard.path for shard in shards], "size": size, "seconds": seconds}


def _is_manifest(path: Path) -> bool:
    try:
        return {"format_version", "jobs"} <= read_json(path).keys()
    except SourceError:
        return False


def _job_fingerprint(job: Job) -> str:
    """Tells whether a record is about this job, without opening the job's model."""
    fields = asdict(job)
    del fields["release"]  # it changes no file, and earlier releases' records are without it
    if isinstance(job.imatrix, ImatrixJob) and not job.imatrix.flags:
        del fields["imatrix"]["flags"]
    return fingerprint(fields, sort_keys=True)
