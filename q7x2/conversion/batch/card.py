"""A model card for a release's files: the Hub's front matter, a table, and a plot.

Any name may come from a model's files. So each is escaped, or in the front matter, left out
unless it is a plain word.
"""

import html
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import yaml

import q7x2
from q7x2.conversion.batch.jobs import Job
from q7x2.conversion.batch.ledger import Record
from q7x2.conversion.calibrate import CALIBRATION_KEYS
from q7x2.conversion.formats import IMATRIX_KEYS
from q7x2.conversion.metadata import COMMIT_KEY, HUB, is_public
from q7x2.io.display import in_units, one_line
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.hub import HubId
from q7x2.io.paths import without_folder
from q7x2.io.sources import open_container

_WORD = re.compile(r"\w[\w .:/+#?=%&-]{0,200}")
_MARKUP = re.compile(r"[\\`*\[\]()|#!~$:@{}]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)
# Tags that say how the source is stored, and are not true of these files.
_FORMAT_TAGS = ("safetensors", "pytorch", "onnx", "transformers", "transformers.js", "mlx", "peft")
_SCORES = {"kl_divergence": "KL divergence", "top_agreement": "Same top token"}


class Entry(NamedTuple):
    """A finished job, with its record and its file's keys."""

    job: Job
    record: Record
    keys: Mapping[str, Any]

    @classmethod
    def of(cls, job: Job, record: Record) -> "Entry":
        with open_container(job.path.with_name(record["files"][0]["name"])) as container:
            keys = {k: x for k, x in container.metadata.items() if not k.startswith("tokenizer.")}
        return cls(job, record, keys)

    @property
    def label(self) -> str:
        return self.job.name.removeprefix(f"{self.job.release.name}-")

    @property
    def scores(self) -> Mapping[str, Any] | None:
        return self.record["evaluation"] if self.job.release.texts else None

    @property
    def rounding(self) -> str:
        if any(key.startswith(CALIBRATION_KEYS) for key in self.keys):
            return "calibrated"
        return "imatrix" if any(key.startswith(IMATRIX_KEYS) for key in self.keys) else "plain"


def card_text(entries: Sequence[Entry], plot: Path | None) -> str:
    """The card of one model's files. `plot` lies beside it."""
    first, entries = entries[0], sorted(entries, key=lambda entry: entry.record["size"])
    parts = [
        f"---\n{yaml.safe_dump(_front_matter(first), sort_keys=False, width=1000)}---",
        f"# {_text(first.job.release.name)} in GGUF",
        _origin(first),
        "## Files",
        _table(entries),
    ]
    if plot is not None:
        parts.append(f"![KL divergence against size]({quote(plot.name)})")
    if first.scores is not None:
        texts = ", ".join(_text(path.name) for path in first.job.release.texts)
        parts.append(
            "KL divergence is from the unquantized model's predictions, in nats, and lower is "
            f"better. It was measured by `q7x2 eval` on {first.scores['tokens']:,} tokens of "
            f"{texts}, where that model's perplexity is {first.scores['reference_perplexity']:.3f}."
        )
    if rebalanced := [_text(entry.label) for entry in entries if mark_of(entry.keys)]:
        parts.append(
            f"Rebalanced: {', '.join(rebalanced)}. Adapters, importance matrices and mmproj files "
            "of the original model do not fit these, and llama.cpp will not say so."
        )
    if all(entry.record.get("check") == [] for entry in entries):
        parts.append("Every file passed `q7x2 inspect --check`.")
    return "\n\n".join(parts) + "\n"


def _front_matter(entry: Entry) -> dict[str, Any]:
    def words(key: str) -> list[str]:
        value = entry.keys.get(f"general.{key}", [])
        values = str(value).split(",") if not isinstance(value, list) else map(str, value)
        return [
            each for each in map(str.strip, values) if _WORD.fullmatch(each) and is_public(each)
        ]

    def one_or_all(values: list[str]) -> str | list[str]:
        return values[0] if len(values) == 1 else values

    bases = _base_models(entry)
    # A file differs from its base by more than rounding if that is not its source itself.
    is_source = "lora" not in entry.job.options and bases == [_source_repo(entry)]
    fields = {
        "license": one_or_all(words("license")),
        "license_name": one_or_all(words("license.name")),
        "license_link": one_or_all(words("license.link")),
        "language": words("languages"),
        "base_model": one_or_all(bases),
        "base_model_relation": bases and ("quantized" if is_source else "finetune"),
        "library_name": "gguf",
        "tags": list(
            dict.fromkeys(["gguf", *(tag for tag in words("tags") if tag not in _FORMAT_TAGS)])
        ),
    }
    return {field: value for field, value in fields.items() if value}


def _base_models(entry: Entry) -> list[str]:
    """The source's repository or, for a local one, those that its own card names."""
    if repo := _source_repo(entry):
        return [repo]
    urls = (x for key, x in entry.keys.items() if re.fullmatch(r"general\.base_model.*_url", key))
    return list(filter(None, map(_repo, urls)))


def _source_repo(entry: Entry) -> str | None:
    is_on_hub = "://" in entry.job.source
    return _repo(entry.job.source if is_on_hub else entry.keys.get("general.source.repo_url"))


def _repo(address: object) -> str | None:
    hub_id = HubId.parse(address) if isinstance(address, str) else None
    return hub_id.repo if hub_id else None


def _origin(entry: Entry) -> str:
    """A sentence on what the files were made from."""
    keys, repo = entry.keys, _source_repo(entry)
    name = _text(repo or keys.get("general.name") or entry.job.release.name)
    sentence = f"[{name}]({HUB}{repo})" if repo else name
    if COMMIT_KEY in keys:
        sentence += f" at commit {_text(str(keys[COMMIT_KEY])[:12])}"
    if "lora" in entry.job.options:
        sentence += f", merged with a LoRA adapter ({_text(keys.get('general.finetune'))})"
    return f"These files hold {sentence}. q7x2 {q7x2.__version__} converted them for llama.cpp."


def _table(entries: Sequence[Entry]) -> str:
    header = ["File", "Rounding", "Size", "Bits per weight"]
    if entries[0].scores is not None:
        header += [*_SCORES.values(), "Perplexity"]
    rows = [header, ["---", "---", *["---:"] * (len(header) - 2)]]
    for entry in entries:
        record, scores = entry.record, entry.scores
        links = (f"[{_text(file['name'])}]({quote(file['name'])})" for file in record["files"])
        size = sum(file["size"] for file in record["files"])
        row = [", ".join(links), entry.rounding, in_units(size), f"{record['bits_per_weight']:.2f}"]
        if scores is not None:
            row.append(f"{scores['kl_divergence']:.4f} ± {scores['kl_divergence_error']:.4f}")
            row += [f"{scores['top_agreement']:.1%}", f"{scores['perplexity']:.3f}"]
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _text(value: object) -> str:
    """A value as Markdown that shows it as it is: with no tag, link, emphasis or formula."""
    return html.escape(_MARKUP.sub(r"\\\g<0>", one_line(without_folder(str(value)))), quote=False)
