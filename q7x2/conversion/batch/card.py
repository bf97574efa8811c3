"""A model card for a release's files: the Hub's front matter, what to take, and a table.

Any name may come from a model's files. So each is escaped, or in the front matter, left out
unless it is a plain word.
"""

import html
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

import q7x2
from q7x2.conversion.batch.entries import Entry, baseline, context, recommended
from q7x2.conversion.batch.usage import commands, pipeline_tag
from q7x2.conversion.metadata import COMMIT_KEY, HUB, is_public
from q7x2.io.display import in_units, one_line
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.hub import HubId
from q7x2.io.paths import without_folder
from q7x2.io.resume import Identity
from q7x2.models.mapping.pooling import left_to_caller
from q7x2.reports.facts import cache_bytes

_WORD = re.compile(r"\w[\w .:/+#?=%&-]{0,200}")
_MARKUP = re.compile(r"[\\`*\[\]()|#!~$:@{}]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)
# Tags that say how the source is stored, and are not true of these files.
_FORMAT_TAGS = ("safetensors", "pytorch", "onnx", "transformers", "transformers.js", "mlx", "peft")
_SCORES = {"kl_divergence": "KL divergence", "top_agreement": "Same top token"}


def card_text(entries: Sequence[Entry], plot: Path | None, tasks: Sequence[str]) -> str:
    """The card of one model's files. `plot` lies beside it. The source's card names `tasks`."""
    first, entries = entries[0], sorted(entries, key=lambda entry: entry.size)
    choice, rule = recommended(entries)
    task = pipeline_tag(choice, entries, tasks)
    parts = [
        f"---\n{yaml.safe_dump(_front_matter(first, task), sort_keys=False, width=1000)}---",
        f"# {_text(first.job.release.name)} in GGUF",
        _origin(first, entries),
        "## Which file to take",
        *_advice(choice, rule, entries),
        "## Files",
        _table(entries, choice),
        *_memory_note(entries),
    ]
    if plot is not None:
        parts.append(f"![KL divergence against size]({quote(plot.name)})")
        if plain := ", ".join(_text(entry.label) for entry in baseline(entries)):
            parts.append(
                f"The line joins llama.cpp's plain recipes, as q7x2 writes them: {plain}. A file "
                "below it loses less for its size."
            )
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


def _advice(choice: Entry, rule: str, entries: Sequence[Entry]) -> Iterator[str]:
    """The paragraphs that recommend a file, and say how to run it."""
    tower, memory = choice.mmproj(entries), choice.memory(entries)
    files = _link(choice.shards[0])
    if len(choice.shards) > 1:
        files += f" and its other shards, {len(choice.shards)} files in all"
    if tower:
        files += f", with {_link(tower)} for images"
    needs = f" It needs about {in_units(memory)} of memory." if memory else ""
    yield f"Take {files}. {rule}{needs}"
    for program, line in commands(choice, entries).items():
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", line))])
        yield f"With {program}:\n\n{fence}sh\n{line}\n{fence}"
    if choice.spec and choice.suits_llama_cpp:
        yield from map(_text, left_to_caller(choice.spec))


def _memory_note(entries: Sequence[Entry]) -> Iterator[str]:
    if specs := [entry.spec for entry in entries if entry.spec]:
        tokens, tower = context(entries), any(entry.job.mmproj for entry in entries)
        held = "the weights and the mmproj" if tower else "the weights"
        if cache_bytes(specs[0], tokens, "bfloat16"):
            held += f", plus a 16-bit KV cache and any recurrent state for {tokens:,} tokens"
        yield f"Memory is for {held}. The program and its working buffers take more."


def _front_matter(entry: Entry, task: str | None) -> dict[str, Any]:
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
        "pipeline_tag": task,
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


def _origin(entry: Entry, entries: Sequence[Entry]) -> str:
    """What the files were made from, and for which program."""
    keys, repo = entry.keys, _source_repo(entry)
    name = _text(repo or keys.get("general.name") or entry.job.release.name)
    sentence = f"[{name}]({HUB}{repo})" if repo else name
    if COMMIT_KEY in keys:
        sentence += f" at commit {_text(str(keys[COMMIT_KEY])[:12])}"
    if "lora" in entry.job.options:
        sentence += f", merged with a LoRA adapter ({_text(keys.get('general.finetune'))})"
    sentence = f"These files hold {sentence}. q7x2 {q7x2.__version__} converted them"
    if not (own := [_text(each.label) for each in entries if not each.suits_llama_cpp]):
        return f"{sentence} for llama.cpp."
    which = "They are" if len(own) == len(entries) else "These are"
    listed = "" if len(own) == len(entries) else f": {', '.join(own)}"
    return f"{sentence}. {which} for q7x2 alone, as llama.cpp may refuse or misread them{listed}."


def _table(entries: Sequence[Entry], choice: Entry) -> str:
    has_towers = any(entry.job.mmproj for entry in entries)
    has_memory = any(entry.spec for entry in entries)
    names = ["File", *["mmproj"] * has_towers, "Rounding"]
    header = [*names, "Size", *["Memory"] * has_memory, "Bits per weight"]
    if entries[0].scores is not None:
        header += [*_SCORES.values(), "Perplexity"]
    rows = [header, ["---" if name in names else "---:" for name in header]]
    for entry in entries:
        scores, tower, memory = entry.scores, entry.mmproj(entries), entry.memory(entries)
        row = [", ".join(map(_link, entry.shards)) + " (recommended)" * (entry is choice)]
        row += [f"{_link(tower)}, {in_units(tower['size'])}" if tower else ""] * has_towers
        row += [entry.rounding, in_units(entry.size)]
        row += [in_units(memory) if memory else ""] * has_memory
        row.append(f"{entry.record['bits_per_weight']:.2f}")
        if scores is not None:
            row.append(f"{scores['kl_divergence']:.4f} ± {scores['kl_divergence_error']:.4f}")
            row += [f"{scores['top_agreement']:.1%}", f"{scores['perplexity']:.3f}"]
        rows.append(row)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _link(file: Identity) -> str:
    return f"[{_text(file['name'])}]({quote(file['name'])})"


def _text(value: object) -> str:
    """A value as Markdown that shows it as it is: with no tag, link, emphasis or formula."""
    return html.escape(_MARKUP.sub(r"\\\g<0>", one_line(without_folder(str(value)))), quote=False)
