"""What a released model is for: its task on the Hub, and the commands that run it."""

import shlex
from collections.abc import Sequence
from typing import NamedTuple

from q7x2.conversion.batch.entries import Entry, context
from q7x2.models.mapping import pooling
from q7x2.tokenizer.vocabulary import TEMPLATE_KEY


class _Kind(NamedTuple):
    """A kind of model. `flags` are those that both programs take."""

    pipeline_tag: str
    llama_cpp: str
    q7x2: str
    flags: str = ""


_CHAT = _Kind("text-generation", "llama-cli {llama}", "chat {model}")
_BASE = _Kind(
    "text-generation",
    "llama-completion {llama}",
    "generate {model} --raw",
    '-n 128 -p "Once upon a time"',
)
_VISION = _Kind(
    "image-text-to-text",
    "llama-mtmd-cli {llama} --jinja",
    "generate {model}",
    '--mmproj {mmproj} --image photo.jpg -p "What is this?"',
)
_EMBEDDER = _Kind("feature-extraction", "llama-embedding {llama}", "embed {model}", '-p "A cat."')
_RERANKER = _Kind(
    "text-ranking",
    "llama-server {llama} --rerank",
    'rerank {model} --query "Who wrote it?" -p "Ann wrote it." -p "It rains."',
)
_CLASSIFIER = _RERANKER._replace(pipeline_tag="text-classification")

# The Hub's tasks that a language model may have. It takes no `pipeline_tag` outside its own list.
_TASKS = """text-generation text-classification token-classification zero-shot-classification
question-answering table-question-answering translation summarization fill-mask feature-extraction
sentence-similarity text-ranking image-text-to-text image-to-text video-text-to-text
audio-text-to-text visual-question-answering document-question-answering visual-document-retrieval
automatic-speech-recognition text-to-speech text-to-audio any-to-any"""


def pipeline_tag(entry: Entry, entries: Sequence[Entry], stated: Sequence[str]) -> str | None:
    """The first of the source's `stated` tasks that the Hub knows, or else that of its kind."""
    kind = _kind(entry, entries)
    return next((tag for tag in stated if tag in _TASKS.split()), kind and kind.pipeline_tag)


def commands(entry: Entry, entries: Sequence[Entry]) -> dict[str, str]:
    """A POSIX shell's line for each program that can run the file, in the folder that holds it."""
    if (kind := _kind(entry, entries)) is None:
        return {}
    model, tower = _word(entry.shards[0]["name"]), entry.mmproj(entries)
    words = {
        "model": model,
        "llama": f"-m {model} -c {context(entries)}",
        "mmproj": tower and _word(tower["name"]),
    }
    lines = {}
    if entry.suits_llama_cpp:
        lines["llama.cpp"] = kind.llama_cpp
    if entry.spec and not (entry.spec.pooling and entry.spec.pooling.unsupported):
        lines["q7x2"] = f"q7x2 {kind.q7x2}"
    return {name: f"{line} {kind.flags}".strip().format(**words) for name, line in lines.items()}


def _kind(entry: Entry, entries: Sequence[Entry]) -> _Kind | None:
    """None for a file that is no language model, such as an adapter or an mmproj."""
    if entry.spec is None:
        if "tokenizer.ggml.model" not in entry.keys:
            return None
        if number := entry.keys.get(f"{entry.keys.get('general.architecture')}.{pooling.TYPE}"):
            return _RERANKER if number == pooling.RANK else _EMBEDDER
    elif head := entry.spec.pooling:
        if head.labels > 1 and not head.yes_no:
            return _CLASSIFIER
        return _RERANKER if head.labels else _EMBEDDER
    if entry.mmproj(entries):
        return _VISION
    return _CHAT if entry.keys.get(TEMPLATE_KEY) else _BASE


def _word(name: str) -> str:
    """A file's name as one word of a command, which cannot be taken for a flag or a Hub id."""
    return shlex.quote(f"./{name}")
