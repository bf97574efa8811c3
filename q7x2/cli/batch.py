"""Run the conversions that a TOML file lists, and skip those that are done."""

import argparse
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from q7x2.cli import common
from q7x2.io.display import Row, Table, in_units
from q7x2.io.paths import expand_home
from q7x2.io.progress import announce, duration

if TYPE_CHECKING:
    from q7x2.conversion.batch.jobs import Job
    from q7x2.conversion.batch.plans import JobPlan
    from q7x2.conversion.batch.run import BatchRun, Outcome

EXAMPLE = "q7x2 batch examples/jobs.toml --shard 1/2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("jobs", metavar="JOBS.toml", help="the job file; paths in it are relative to it")
    add("--shard", metavar="I/N", type=_shard, default=(1, 1), help="run the Ith of N parts")
    add("--overwrite", action="store_true", help="also replace files that no batch wrote")
    add("--dry-run", action="store_true", help="list the jobs, their sizes, and which would run")
    common.add_mesh(add, "calibrate on several devices, as in data=4")


def run(options: argparse.Namespace) -> int:
    from q7x2.conversion.batch.jobs import read_jobs
    from q7x2.conversion.batch.kept import calibrations
    from q7x2.conversion.batch.plans import plan_job, total_needs
    from q7x2.conversion.batch.run import BatchRun
    from q7x2.conversion.estimate import check_room
    from q7x2.io.resume import saved_bytes

    batch = BatchRun(
        read_jobs(options.jobs),
        expand_home(options.jobs),
        overwrite=options.overwrite,
        mesh=options.mesh,
    )
    jobs = batch.shard(*options.shard)
    foresee = partial(
        plan_job, overwrite=options.overwrite, is_dry_run=options.dry_run, mesh=options.mesh
    )
    plans = list(map(foresee, jobs))
    if options.dry_run:
        return _show_plans(plans)

    check_room(total_needs(plans))
    batch.write_manifest()
    outcomes = []
    for number, job in enumerate(jobs, 1):
        outcome = batch.run(job, partial(_announce, f"[{number}/{len(jobs)}] {job.name}"))
        if outcome.status == "failed":
            common.note(f"error: {job.name}: {outcome.record['error']}")
        outcomes.append(outcome)
        batch.update_manifest(outcome)
    for failure in (failures := list(batch.release(jobs))):
        common.note(f"error: {failure}")
    batch.write_manifest()
    _show_outcomes(outcomes, batch)
    for folder in dict.fromkeys(calibrations(job.path.parent) for job in jobs):
        if size := saved_bytes(folder):
            common.note(f"Calibrations take {in_units(size)} in {folder}. Only later jobs need it.")
    common.note(f"The manifest is {batch.manifest}")
    return int(bool(failures) or any(outcome.status == "failed" for outcome in outcomes))


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not int(match[2]) or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I at most N, such as 1/4")
    return int(match[1]), int(match[2])


def _announce(heading: str, is_metadata_only: bool) -> None:
    announce(f"{heading}: new metadata only" if is_metadata_only else heading)


def _show_plans(plans: Sequence["JobPlan"]) -> int:
    from q7x2.conversion.batch.plans import job_seconds, total_needs
    from q7x2.conversion.estimate import check_room

    header = ("job", "would", "MB", "bits/weight", "memory", "time", "source", "settings")
    common.show(str(Table(list(map(_plan_row, plans, seconds := job_seconds(plans))), header)))
    for job, action, _, _, error, _ in plans:
        if error is not None:
            common.note(f"{'error' if action == 'fail' else 'warning'}: {job.name}: {error}")
    if needs := total_needs(plans):
        places = (f"{in_units(size)} in {path}" for path, size in needs)
        common.show(f"Needs {', '.join(places)}")
        common.show(f"Takes about {duration(sum(seconds))} on this machine")
        check_room(needs, only_warn=True)
    return int(any(each.action == "fail" for each in plans))


def _plan_row(plan: "JobPlan", seconds: float) -> Row:
    job, action, record, result, *_ = plan
    figures = _figures(result.to_dict() if result else record if action == "skip" else None)
    memory = in_units(result.peak_memory or 0) if result and action == "run" else ""
    return (
        job.name,
        action,
        *figures,
        memory,
        duration(seconds) if memory else "",
        job.source,
        _settings(job),
    )


def _settings(job: "Job") -> str:
    from q7x2.conversion.batch.jobs import ImatrixJob

    settings = {"quant": job.quant, "output": job.path, **job.options}
    if isinstance(job.imatrix, ImatrixJob):
        text = ",".join(map(str, job.imatrix.text))
        settings |= {"text": text, "chunks": job.imatrix.chunks or "all", "ctx": job.imatrix.ctx}
        settings |= dict.fromkeys(job.imatrix.flags, True)
    elif job.imatrix:
        settings["imatrix"] = job.imatrix
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _show_outcomes(outcomes: Sequence["Outcome"], batch: "BatchRun") -> None:
    header = ("job", "status", "MB", "bits/weight", "seconds", "KL divergence")
    rows: list[Row] = []
    for job, status, record in outcomes:
        seconds = f"{record['seconds']:.1f}" if status == "done" else ""
        scores = batch.evaluation(job)
        divergence = f"{scores['kl_divergence']:.6f}" if scores else ""
        figures = _figures(None if status == "failed" else record)
        rows.append((job.name, status, *figures, seconds, divergence))
    columns = len(header) if any(row[-1] for row in rows) else -1
    common.show(str(Table([row[:columns] for row in rows], header[:columns])))


def _figures(record: Mapping[str, Any] | None) -> tuple[str, str]:
    if record is None:
        return "", ""
    return f"{record['size'] / 1e6:,.1f}", f"{record['bits_per_weight']:.2f}"
