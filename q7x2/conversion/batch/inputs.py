"""What a job's files are made from, as plain data whose fingerprints go into its record."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from q7x2.calibration.self_text import SELF
from q7x2.conversion.batch import ledger
from q7x2.conversion.batch.jobs import ImatrixJob, Job
from q7x2.conversion.plan import MAKING_KEYS
from q7x2.errors import OutputError
from q7x2.io import hub
from q7x2.io.resume import Identity, digest, fingerprint, identify, stamp
from q7x2.io.text import read_json
from q7x2.source import Source, only_describes

MANIFEST_SUFFIX = ".manifest.json"
# Options that change no tensor, or that count by the content of the file that they name.
_NOT_OF_TENSORS = ("override_kv", "chat_template", "lora", "plan")
_TOKENIZER_LABELS = ("chat_template", "eos_token", "pad_token")  # in tokenizer_config.json


@dataclass(frozen=True)
class JobInputs:
    """Records hold fingerprints of these lists. If a layout changes, every job runs again.

    Attributes:
        sources: The identities of the files of the source and of any adapter.
        model_and_text: What an imatrix is made from.
        everything: What the job's files are made from.
        of_tensors: A fingerprint of what their tensors are made from, which leaves metadata out.
        former: The fingerprints that earlier releases gave those three, each with today's.
    """

    sources: list[Identity]
    model_and_text: list[object]
    everything: list[object]
    of_tensors: str
    former: dict[str, str]

    def made(self, record: ledger.Record) -> bool:
        """Whether the record's files were made from just these inputs."""
        found = record.get("fingerprint", "")
        return self.former.get(found, found) == fingerprint(self.everything)

    def made_tensors(self, record: ledger.Record) -> bool:
        """The same for the tensors in its files."""
        found = record.get("tensors", "")
        return self.former.get(found, found) == self.of_tensors


def gather(job: Job, source: Source) -> JobInputs:
    files = [file for file in source.files if not _is_the_batchs(file, job)]
    if job.path.exists() and any(map(job.path.samefile, files)):
        raise OutputError(f"{job.path} is the source. Give the model another name.")

    known = ledger.read_record(job.path).get("sources", ())
    sources = [identify(file, known) for file in files]
    hashes = {file: identity["sha256"] for file, identity in zip(files, sources, strict=True)}
    samples, keys = _sample_inputs(job), job.options.keys() & {"plan", "chat_template"}
    named = {key: digest(Path(job.options[key])) for key in keys}
    weights = [_for_tensors(file, hashes[file]) for file in files if not only_describes(file)]

    def layout(stand_ins: list[object], job: Job) -> tuple[list[object], list[object], object]:
        model_and_text, options = [*stand_ins, *samples], sorted((job.options | named).items())
        recipe = [job.quant, named.get("plan"), _options_for_tensors(job)]
        return model_and_text, [model_and_text, job.quant, options], [weights, samples, recipe]

    # Of a path, only the name counts, so that a project may be renamed or moved.
    now = layout(list(hashes.values()), replace(job, options=job.options_with(_name)))
    # The one migration of records: earlier releases had whole paths, and the first, other files.
    former = {
        fingerprint(old): fingerprint(new)
        for stand_ins in (list(hashes.values()), *_release_1_sources(hashes))
        for old, new in zip(layout(list(stand_ins), job), now, strict=True)
    }
    return JobInputs(sources, now[0], now[1], fingerprint(now[2]), former)


def _name(path: str) -> str:
    return Path(path).name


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


def _release_1_sources(hashes: Mapping[Path, str]) -> list[list[object]]:
    """What stood for a source's files in the first release's fingerprints.

    They had no model card from the Hub, and at first a file's stamp in place of its hash.
    """

    def stamped(path: Path) -> object:
        real = path.resolve()
        if real != path and real.parent.name == "blobs":  # the Hub's cache
            return [path.name, real.name]
        return {key: stamp(path)[key] for key in ("name", "size", "modified")}

    files = [file for file in hashes if file.name != hub.CARD or not hub.origin_of(file.parent)]
    return [list(map(stamped, files)), list(map(hashes.get, files))]
