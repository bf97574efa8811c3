"""Whether a job's imatrix makes any difference to its file. Formats such as Q8_0 ignore one."""

from collections.abc import Collection

from q7x2.calibration.imatrix import Imatrix
from q7x2.conversion.batch.jobs import ImatrixJob, Job
from q7x2.conversion.batch.ledger import Record
from q7x2.conversion.formats import IMATRIX_KEYS
from q7x2.io.names import EMBEDDING, HEAD
from q7x2.io.sources import open_container
from q7x2.quants.quantizers.catalog import uses_importance


def used_imatrix(job: Job, record: Record) -> bool:
    """Whether a finished job's tensors were rounded with an imatrix, which a copy inherits.

    The file's keys alone do not tell. They may be the source's, and llama-quantize and earlier
    releases write them for any imatrix that they are given.
    """
    if "used_imatrix" in record:
        return bool(record["used_imatrix"])
    if job.imatrix is None and job.quant != "COPY":
        return False
    with open_container(job.path.with_name(record["files"][0]["name"])) as container:
        has_keys = any(key.startswith(IMATRIX_KEYS) for key in container.metadata)
    formats = record["formats"]
    return has_keys and any(uses_importance(formats[name]) for name in _covered(job, formats))


def _covered(job: Job, names: Collection[str]) -> set[str]:
    """The tensors that the imatrix may have an entry for."""
    if job.imatrix is not None and not isinstance(job.imatrix, ImatrixJob):
        return set(names) & set(Imatrix.load(job.imatrix))
    has_head = job.imatrix is not None and "process_output" in job.imatrix.flags
    return {name for name in names if not name.endswith(EMBEDDING) and (has_head or name != HEAD)}
