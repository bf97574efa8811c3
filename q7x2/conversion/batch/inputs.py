"""What a job's files are made from, as plain data whose fingerprints go into its record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from q7x2.calibration.self_text import SELF
from q7x2.conversion.batch import ledger
from q7x2.conversion.batch.jobs import ImatrixJob, Job
from q7x2.conversion.contents import only_describes, source_files
from q7x2.conversion.plan import MAKING_KEYS
from q7x2.errors import OutputError
from q7x2.io import hub
from q7x2.io.container import Container
from q7x2.io.paths import StrPath
from q7x2.io.resume import Identity, digest, fingerprint, identify, stamp
from q7x2.io.sources import open_container
from q7x2.io.text import read_json
from q7x2.lora.reading import open_adapter

MANIFEST_SUFFIX = ".manifest.json"
# Options that change no tensor, or that count by the content of the file that they name.
_NOT_OF_TENSORS = ("override_kv", "chat_template", "lora", "plan")
_TOKENIZER_LABELS = ("chat_template", "eos_token", "pad_token")  # in tokenizer_config.json


@dataclass(frozen=True)
class Inputs:
    """Records hold fingerprints of these lists. If a layout changes, every job runs again.

    Attributes:
        sources: The identities of the files of the source and of any adapter.
        model_and_text: What an imatrix is made from.
        everything: What the job's files are made from.
        of_tensors: A fingerprint of what their tensors are made from, which leaves metadata out.
        former: The other two lists as earlier releases would have made them.
    """

    sources: list[Identity]
    model_and_text: list[object]
    everything: list[object]
    of_tensors: str
    former: list[tuple[list[object], list[object]]]

    def made(self, record: ledger.Record) -> bool:
        """Whether the record's files were made from just these inputs."""
        spellings = (self.everything, *(everything for _, everything in self.former))
        return record.get("fingerprint") in list(map(fingerprint, spellings))


def gather(job: Job, opener: Callable[[StrPath], Container] = open_container) -> Inputs | None:
    """None if some weights are still on the Hub, which `opener` may leave there."""
    containers = [opener(job.source)]
    if "lora" in job.options:
        containers.append(open_adapter(job.options["lora"], opener))
    if any(container.remote_bytes for container in containers):
        return None
    files = [file for container in containers for file in source_files(container)]
    files = [file for file in files if not _is_the_batchs(file, job)]
    if job.path.exists() and any(map(job.path.samefile, files)):
        raise OutputError(f"{job.path} is the source. Give the model another name.")

    known = ledger.read_record(job.path).get("sources", ())
    sources = [identify(file, known) for file in files]
    hashes = {file: identity["sha256"] for file, identity in zip(files, sources, strict=True)}
    samples, options = _sample_inputs(job), job.options
    named = {key: digest(Path(options[key])) for key in ("plan", "chat_template") if key in options}
    recipe = [job.quant, sorted((options | named).items())]

    # Earlier releases fetched no model card from the Hub.
    fetched = [file for file in files if file.name != hub.CARD or not hub.origin_of(file.parent)]
    spellings: list[list[object]] = [
        [*map(_first_release_identity, fetched), *samples],
        [*map(hashes.get, fetched), *samples],
    ]
    model_and_text = [*(identity["sha256"] for identity in sources), *samples]
    of_tensors = [
        [_for_tensors(file, hashes[file]) for file in files if not only_describes(file)],
        samples,
        [job.quant, named.get("plan"), _options_for_tensors(job)],
    ]
    return Inputs(
        sources,
        model_and_text,
        [model_and_text, *recipe],
        fingerprint(of_tensors),
        [(spelling, [spelling, *recipe]) for spelling in spellings if spelling != model_and_text],
    )


def _is_the_batchs(file: Path, job: Job) -> bool:
    """The manifest or the card, which may lie in the source's folder."""
    is_card = job.release.card is not None and file.resolve() == job.release.card.resolve()
    return is_card or file.name.endswith(MANIFEST_SUFFIX)


def _sample_inputs(job: Job) -> list[object]:
    """What a job learns from: its imatrix, or its texts and how they are cut."""
    inputs: list[object] = []
    if isinstance(job.imatrix, ImatrixJob):
        inputs += [job.imatrix.chunks, job.imatrix.ctx, *map(digest, job.imatrix.text)]
        inputs += job.imatrix.flags
    elif job.imatrix:
        inputs.append(digest(job.imatrix))
    texts: Sequence[str] = job.options.get("calibrate", ())
    return inputs + [digest(Path(text)) for text in texts if text != SELF]


def _for_tensors(file: Path, sha256: str) -> object:
    """What stands for a file. A tokenizer's config may hold the template, which does not count."""
    if file.name != "tokenizer_config.json":
        return sha256
    settings = {key: x for key, x in read_json(file).items() if key not in _TOKENIZER_LABELS}
    return fingerprint(settings, sort_keys=True)


def _options_for_tensors(job: Job) -> list[object]:
    options = [(key, x) for key, x in sorted(job.options.items()) if key not in _NOT_OF_TENSORS]
    # These keys are carried over with the tensors, so their overrides would stick.
    overrides = job.options.get("override_kv", {})
    return [*options, *((key, x) for key, x in overrides.items() if key.startswith(MAKING_KEYS))]


def _first_release_identity(path: Path) -> object:
    """What stood for a source's file in the first release's records, which must stay valid."""
    real = path.resolve()
    if real != path and real.parent.name == "blobs":  # the Hub's cache
        return [path.name, real.name]
    return {key: stamp(path)[key] for key in ("name", "size", "modified")}
