"""A GGUF's tokenizer, as a `Tokenizer` or as the files of a Hugging Face folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from q7x2.errors import Notes
from q7x2.tokenizer.bpe import BpeCodec, bpe_pipeline
from q7x2.tokenizer.encoders import ORIGIN, encoder_pipeline, repaired
from q7x2.tokenizer.interface import Codec, Tokenizer
from q7x2.tokenizer.pipeline import PipelineCodec
from q7x2.tokenizer.templates import ChatTemplates
from q7x2.tokenizer.vocabulary import ENCODER_MODELS, Vocabulary, template_name


def from_gguf(metadata: Mapping[str, Any], notes: Notes) -> Tokenizer:
    """The tokenizer that a GGUF's metadata describes."""
    metadata = repaired(metadata, notes)
    vocabulary = Vocabulary(metadata, notes)
    if vocabulary.model in ENCODER_MODELS:
        pipeline = encoder_pipeline(vocabulary, metadata)
        codec: Codec = PipelineCodec(pipeline, ORIGIN, vocabulary.splits_special)
    else:
        codec = BpeCodec(vocabulary)
    chat = ChatTemplates(vocabulary.templates, vocabulary.role_names())
    return Tokenizer(codec, len(vocabulary.tokens), vocabulary.framing, chat)


def write_folder(metadata: Mapping[str, Any], folder: Path, notes: Notes) -> None:
    """Write `tokenizer.json`, `tokenizer_config.json` and the chat templates into `folder`."""
    metadata = repaired(metadata, notes)
    vocabulary = Vocabulary(metadata, notes)
    is_encoder = vocabulary.model in ENCODER_MODELS
    backend = encoder_pipeline(vocabulary, metadata) if is_encoder else bpe_pipeline(vocabulary)
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    spec = json.loads(backend.to_str())
    spec["post_processor"] = _post_processor(vocabulary)
    config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the class that takes tokenizer.json as is
        "clean_up_tokenization_spaces": False,
        # transformers treats every token named here as an added token, so list only those that are.
        **{role: name for role, name in vocabulary.role_names().items() if name in added},
    }
    if vocabulary.framing.second_type:
        config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    if vocabulary.framing.truncates_left:
        config["truncation_side"] = "left"
    if vocabulary.splits_special:
        config["split_special_tokens"] = True
    files = {
        "tokenizer.json": json.dumps(spec, ensure_ascii=False),
        "tokenizer_config.json": json.dumps(config, ensure_ascii=False, indent=2),
    }
    for name, template in vocabulary.templates.items():
        stem = template_name(name)[:100]  # the name is from the GGUF: make it a safe file name
        path = "chat_template" if name == "default" else f"additional_chat_templates/{stem}"
        files[f"{path}.jinja"] = template
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode(errors="replace"))


def _post_processor(vocabulary: Vocabulary) -> dict[str, Any]:
    """The step that adds BOS, EOS and a pair's separators, as JSON.

    The library's `TemplateProcessing` class would misread a token that has ":" or "$" in it.
    """
    _, _, prefix, suffix, separators, second_type, _ = vocabulary.framing
    names = {i: vocabulary.tokens[i] for i in prefix + separators + suffix}

    def surround(before: list[int], text: str, after: list[int], kind: int = 0) -> list[Any]:
        left, right = (
            [{"SpecialToken": {"id": names[i], "type_id": kind}} for i in ids]
            for ids in (before, after)
        )
        return [*left, {"Sequence": {"id": text, "type_id": kind}}, *right]

    single = surround(prefix, "A", suffix)
    if separators:
        pair = surround(prefix, "A", separators[:1])
        pair += surround(separators[1:], "B", suffix, second_type)
    else:
        pair = single + surround(prefix, "B", suffix)
    special = {name: {"id": name, "ids": [i], "tokens": [name]} for i, name in names.items()}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
