"""What a job file may ask for once files are made: checking them, scoring them, and a card."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from q7x2.calibration.text import text_chunks
from q7x2.conversion.batch import ledger
from q7x2.conversion.batch.card import card_text
from q7x2.conversion.batch.entries import Entry
from q7x2.conversion.batch.jobs import Job
from q7x2.conversion.batch.ledger import Record
from q7x2.conversion.metadata import stated_tasks
from q7x2.deferred import deferred
from q7x2.errors import SourceError, warn
from q7x2.inference.evaluation import evaluate_all
from q7x2.inference.load import open_streamed
from q7x2.io.atomic import atomic_write
from q7x2.io.paths import reading
from q7x2.io.resume import digest, fingerprint
from q7x2.reports.checks import faults_of
from q7x2.reports.describe import report_of_source
from q7x2.source import open_source

plotting = deferred("q7x2.conversion.batch.plotting")  # it needs matplotlib


def check_can_release(jobs: Sequence[Job], *, overwrite: bool) -> None:
    """Raise now for what would otherwise fail only after all the conversions."""
    for release in dict.fromkeys(job.release for job in jobs):
        for path in release.texts:
            with reading(path):
                path.stat()
        if release.plot is not None:
            _ = plotting.draw
            _check_baseline(release.plot, [job for job in jobs if job.release == release])
        if release.card is not None and not overwrite:
            names = [path.name for path in (release.card, release.plot) if path]
            ledger.check_way(release.card, ledger.read_record(release.card), names)


def _check_baseline(plot: Path, jobs: Sequence[Job]) -> None:
    """No job is added unasked, since each takes a conversion and a run of the model."""
    quantized = [job.is_plain for job in jobs if not job.is_float_or_copy]
    if sum(quantized) < 2 and not all(quantized):
        warn(
            f"{plot} will have no baseline, which takes two plain recipes. To draw one, add "
            'some to quants, such as { quant = "Q4_K_M", calibrate = [], rebalance = false }.'
        )


def checked(job: Job, record: Record) -> Record:
    """The record with the check's result. Raises if the job's files fail it. They stay."""
    if "check" not in record:
        # A shard stands for its whole model, and any mmproj is the last file.
        files = [job.path.with_name(record["files"][0]["name"]), *filter(None, [job.mmproj])]
        # New metadata leaves the values as they were, so those need to pass only once.
        read = not record.get("values_passed")
        failures = [failure for file in files for failure in _failures(file, read_values=read)]
        record = ledger.amend_record(
            job.path, check=failures, values_passed=not (read and failures)
        )
    if record["check"]:
        raise SourceError(
            f"The file is written, but fails its check. {' '.join(record['check'][:3])}"
        )
    return record


def _failures(file: Path, *, read_values: bool) -> list[str]:
    report = report_of_source(source := open_source(file), check=read_values, progress=True)
    return report.check.failures if report.check else faults_of(source, report)


def is_scored(job: Job, record: Record) -> bool:
    return not job.release.texts or record.get("evaluation_of") == _evaluation_inputs(job)


def score(jobs: Sequence[Job]) -> None:
    """Measure finished jobs of one model against it, which runs once, and record the figures."""
    release, first = jobs[0].release, jobs[0]
    source = open_source(*first.model, quiet=True)
    cutting = release.texts, release.ctx, release.chunks
    chunks = text_chunks(source.tokenizer, *cutting, parse_special=release.parse_special)
    files = [job.path.with_name(ledger.read_record(job.path)["files"][0]["name"]) for job in jobs]
    streamed = partial(open_streamed, scratch=first.path.parent)
    results = evaluate_all(list(map(streamed, files)), chunks, streamed(source), progress=True)
    for job, result in zip(jobs, results, strict=True):
        ledger.amend_record(
            job.path, evaluation=asdict(result), evaluation_of=_evaluation_inputs(job)
        )


def write_card(records: Mapping[Path, Record], jobs: Sequence[Job], *, overwrite: bool) -> None:
    """Write the card of one model's finished jobs. One that someone has edited is not replaced."""
    card, plot = jobs[0].release.card, jobs[0].release.plot
    assert card is not None
    entries = [Entry.of(job, records[job.path]) for job in jobs]
    text = card_text(entries, plot, stated_tasks(open_source(jobs[0].source, quiet=True)))

    def make(draft: Path) -> Record:
        with atomic_write(draft, overwrite=True) as stream:
            stream.write(text.encode())
        if plot is None:
            return {"files": [draft]}
        with atomic_write(draft.with_name(plot.name), overwrite=True) as stream:
            plotting.draw(entries, stream)
        return {"files": [draft, draft.with_name(plot.name)]}

    names = [path.name for path in (card, plot) if path]
    ledger.produce(card, text, make, overwrite=overwrite, companions=names)


def _evaluation_inputs(job: Job) -> str:
    """All that a score depends on besides the tensors. A name or a template is not among it."""
    release, overrides = job.release, job.options.get("override_kv", {})
    settings = [pair for pair in overrides.items() if not pair[0].startswith(("general", "token"))]
    cutting = [release.chunks, release.ctx, release.parse_special]
    return fingerprint([*map(digest, release.texts), *cutting, sorted(settings)])
