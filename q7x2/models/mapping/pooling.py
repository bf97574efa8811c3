"""A model's pooling as GGUF keys, and the spec that they give."""

import re
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.names import DENSE, FIRST_DENSE
from q7x2.io.settings import Settings
from q7x2.io.spellings import is_sequence_classifier
from q7x2.models.mapping.family import Has
from q7x2.models.spec import ModelSpec, Pooling

LABELS = "classifier.output_labels"
TYPE, RANK = "pooling_type", 4  # llama.cpp's key, and its value for a classifier
CLASSIFIER_TYPE, MEAN, FIRST = "classifier.pooling_type", 1, 2  # what ModernBERT's classifier gets
GEMMA_EMBEDDING = "gemma-embedding"  # the one architecture in which llama.cpp has Dense modules
CAUSAL, TEMPLATE = "attention.causal", "tokenizer.chat_template.rerank"
OWN = "q7x2.embedding."
MAX_LENGTH, UNSUPPORTED = OWN + "max_length", OWN + "unsupported"
# Each mode's number in GGUF, its name in sentence-transformers, and its flag in older versions.
MODES: dict[Any, tuple[int, str, str]] = {
    "mean": (MEAN, "mean", "mean_tokens"),
    "first": (FIRST, "cls", "cls_token"),
    "last": (3, "lasttoken", "lasttoken"),
}
MODE_FLAG = "pooling_mode_"
BODY_CONFIG, MODEL_CONFIG = "sentence_bert_config.json", "config_sentence_transformers.json"
# Their names in jax.nn, and in torch.nn.
ACTIVATIONS = {name.lower(): name for name in ("Identity", "Tanh", "ReLU", "Sigmoid", "SiLU")}
_BIDIRECTIONAL = re.compile("Bidirectional|BiModel|BiForMNTP|EncoderModel")  # in a class's name

# The one decoder that llama.cpp reranks with. It gives the softmax of the classifier's outputs.
RERANKING = "qwen3."
YES_NO = ["yes", "no"]


def labels(config: Settings) -> list[str]:
    names = config.section("id2label").values
    # The limit keeps a damaged count from filling memory.
    number = len(names) or min(config.count("num_labels", 2), 1 << 20)
    return [str(names.get(str(i), f"LABEL_{i}")) for i in range(number)]


def decoder_keys(config: Settings, gguf: Settings) -> dict[str, Any]:
    """The GGUF keys for a decoder that its config.json makes bidirectional, or a classifier."""
    found: dict[str, Any] = {}
    classes = str([config.values.get("architectures"), config.values.get("auto_map")])
    is_said = config.values.get("use_bidirectional_attention") is True
    if not config.flag("is_causal", not (is_said or _BIDIRECTIONAL.search(classes))):
        found[CAUSAL] = False
    if is_sequence_classifier(config):
        if found:
            raise UnsupportedError(f"{config.origin} has a score head on a bidirectional decoder.")
        # With a row of zeros for "no", llama.cpp's softmax is the sigmoid of a single score.
        is_padded = len(names := labels(config)) == 1 and gguf.prefix == RERANKING
        found = {TYPE: RANK, LABELS: YES_NO if is_padded else names}
        if isinstance(padding := config.values.get("pad_token_id"), int):
            found[OWN + "padding_id"] = padding
    return {gguf.full_name(key): value for key, value in found.items()}


def without_keys(gguf: Settings) -> dict[str, Any]:
    """A GGUF's keys without those that `keys` gives. A classifier keeps its type."""
    stale: tuple[str, ...] = OWN, gguf.full_name(DENSE)
    stale += () if gguf.count(TYPE, 0, least=0) == RANK else (gguf.full_name(TYPE),)
    return {key: value for key, value in gguf.values.items() if not key.startswith(stale)}


def spec(gguf: Settings, has: Has, is_encoder: bool) -> Pooling | None:
    """A model's `Pooling`. An encoder always has one, and a decoder if it embeds or reranks."""
    number, unsupported = gguf.count(TYPE, 0, least=0), str(gguf.values.get(UNSUPPORTED, ""))
    mode = next((mode for mode, (own, *_) in MODES.items() if own == number), None)
    names = gguf.items(LABELS, [])
    shared: dict[str, Any] = {
        "max_length": gguf.count(MAX_LENGTH, None),
        "prompt": str(gguf.values.get(OWN + "prompt", "")),
        "lowercase": gguf.flag(OWN + "lowercase", False),
        "chat": gguf.text(OWN + "chat", ""),
        "generation_prompt": gguf.flag(OWN + "generation_prompt", False),
        "unsupported": unsupported,
    }
    if is_encoder and has("cls.output.weight"):
        if not (has_pooler := has("cls.weight")):
            shared["unsupported"] = "its pooler, which llama.cpp's converter drops"
        is_mean = (has_norm := has("cls.norm.weight")) and gguf.count(CLASSIFIER_TYPE, MEAN) == MEAN
        return Pooling(
            mode="mean" if is_mean else "first",
            labels=len(names) or 1,
            has_pooler=has_pooler,
            pooler_norm=has_norm,
            **shared,
        )
    if number == RANK and not is_encoder:
        return Pooling(
            mode="last",
            labels=len(names) or 1,
            yes_no=names == YES_NO,
            template=str(gguf.values.get(TEMPLATE, "")),
            separators=tuple(_counts(gguf, OWN + "separators")),
            padding_id=gguf.count(OWN + "padding_id", None, least=-1),
            **shared,
        )
    if not (is_encoder or mode or unsupported) and gguf.flag(CAUSAL, True):
        return None
    widths = dense_widths(gguf)
    usual = ["identity"] * len(widths) if gguf.prefix == f"{GEMMA_EMBEDDING}." else []
    activations = gguf.items(OWN + "dense_activations", usual)
    if len(widths) != len(activations) or not set(map(str, activations)) <= ACTIVATIONS.keys():
        raise gguf.error(f"has no known activation for each of its {len(widths)} Dense modules")
    return Pooling(
        mode=mode or "mean",
        dense=tuple(zip(widths, activations, strict=True)),
        normalize=gguf.flag(OWN + "normalize", True),
        dimensions=gguf.count(OWN + "dimensions", None),
        **shared,
    )


def misread(values: Mapping[str, Any], is_new: bool) -> Iterator[str]:
    """What llama.cpp would compute otherwise from a GGUF with these keys, a sentence for each.

    Unless the keys are new, only q7x2's own count: another converter may know llama.cpp better.
    """
    prefix = f"{values.get('general.architecture')}."
    if lacking := values.get(UNSUPPORTED):
        yield f"This model's results need {lacking}, which the file would lack."
    if OWN + "dense_activations" in values:
        yield "llama.cpp would not apply this model's Dense modules."
    if dimensions := values.get(OWN + "dimensions"):
        yield f"llama.cpp would not cut vectors to this model's truncate_dim of {dimensions}."
    is_headless = prefix == "nomic-bert." or values.get(prefix + CAUSAL, True)
    if is_new and values.get(prefix + TYPE) == RANK and is_headless and prefix != RERANKING:
        yield f"llama.cpp has no score head in a {prefix[:-1]} model."


def left_to_caller(spec: ModelSpec) -> Iterator[str]:
    """Notes on what a user of llama.cpp must do, or know, to get this model's results."""
    if (model := spec.pooling) is None:
        return
    is_raw, is_decoder = not model.template, model.mode == "last"
    steps = {
        f"put the prompt {model.prompt!r:.60} before each text": is_raw and model.prompt,
        "wrap each text in the chat template": is_raw and model.chat,
        "join the texts of a pair": is_raw and is_decoder and model.labels,
        "put each text in lower case": model.lowercase,
        "turn off the normalizing of vectors": not (model.normalize or model.labels),
    }
    if listed := ", and ".join(step for step, applies in steps.items() if applies):
        yield f"With llama.cpp, {listed} yourself. q7x2 does so from the file's keys."
    if model.labels and spec.encoder and spec.encoder.token_types > 1:
        yield (
            "llama.cpp gives both texts of a pair the first token type, so its scores for this "
            "reranker will differ from the model's. q7x2 gives each its own."
        )


def conversation(format: str, prompt: str, *texts: str) -> list[dict[str, Any]]:
    """The messages that sentence-transformers makes of a text or a pair."""
    turns = list(zip(("user",) if len(texts) == 1 else ("query", "document"), texts, strict=True))
    return [
        {"role": role, "content": text if format == "flat" else [{"type": "text", "text": text}]}
        for role, text in [("system", prompt)] * bool(prompt) + turns
    ]


def dense_widths(gguf: Settings) -> list[int]:
    names = (f"{DENSE}{number}_feat_out" for number in count(FIRST_DENSE))
    return [gguf.count(name) for name in takewhile(gguf.__contains__, names)]


def _counts(gguf: Settings, key: str) -> list[int]:
    return [gguf.at(index).count(key, least=0) for index in range(len(gguf.items(key, [])))]
