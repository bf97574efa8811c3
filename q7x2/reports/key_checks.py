"""What would stop llama.cpp in a GGUF's keys: their types, the vocabulary, and chat templates.

It converts no type: a count stored as INT32 stops it. It runs some tokenizers that q7x2 does not,
and those are no fault. Templates are checked by rendering short conversations.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from q7x2.arguments import suggestion
from q7x2.errors import ArgumentError, Error, SourceError
from q7x2.io.gguf.writer import value_types
from q7x2.io.names import GGML
from q7x2.tokenizer.splitters import SPLITTERS
from q7x2.tokenizer.templates import ChatTemplates
from q7x2.tokenizer.vocabulary import (
    CONTROL,
    ENCODER_MODELS,
    ROLES,
    TEMPLATE_KEY,
    stop_tokens_from_gguf,
    token_id,
)

# Patterns of keys, in which `model.` stands for the architecture's name.
_TYPES = {
    "UINT32": (
        r"general\.(file_type|quantization_version|alignment|(base_model|dataset)\.count)",
        r"tokenizer\.ggml\.(\w+_token_id|token_type_count)",
        r"model\.(\w*(context|embedding|feed_forward)_length|\w*block_count|vocab_size)",
        r"model\.(expert_(used_|shared_|group_)?count|pooling_type|nextn_predict_layers)",
        r"model\.attention\.(head_count(_kv)?|(key|value)_length\w*|sliding_window|\w+_lora_rank)",
        r"model\.rope\.(dimension_count\w*|scaling\.original_context_length)",
        r"model\.ssm\.(conv_kernel|inner_size|state_size|time_step_rank|group_count)",
    ),
    "INT32": (r"general\.sampling\.(top_k|penalty_last_n|mirostat)",),
    "FLOAT32": (
        r"general\.sampling\.(temp|top_p|min_p|penalty_repeat|xtc_\w+|mirostat_\w+)",
        r"model\.((logit|residual|embedding|expert_weights)_scale|\w+_softcapping)",
        r"model\.attention\.(scale|\w+_epsilon)",
        r"model\.rope\.(freq_base\w*|scale_linear|scaling\.(factor|attn_factor|yarn_\w+))",
        r"adapter\.lora\.alpha",
    ),
    "BOOL": (
        r"tokenizer\.ggml\.(add_(bos|eos|sep)_token|add_space_prefix|remove_extra_whitespaces)",
        r"model\.(attention\.causal|expert_weights_norm|rope\.scaling\.finetuned)",
    ),
    "STRING": (
        r"general\.(architecture|type|name|author|version|organization|basename|finetune)",
        r"general\.(description|quantized_by|size_label|license(\.\w+)?|(source\.)?(repo_)?url)",
        r"tokenizer\.(ggml\.(model|pre)|chat_template(\..+)?)",
        r"model\.rope\.scaling\.type",
    ),
    "ARRAY": (r"tokenizer\.ggml\.(tokens|token_type|scores|merges)", r"general\.(tags|languages)"),
}
_PATTERNS = {name: re.compile("|".join(patterns)) for name, patterns in _TYPES.items()}
_ITEM_TYPES = {
    "tokenizer.ggml.tokens": ("STRING",),
    "tokenizer.ggml.merges": ("STRING",),
    "tokenizer.ggml.token_type": ("INT32",),
    "tokenizer.ggml.scores": ("FLOAT32", "INT32"),
}
# These only describe a model, so llama.cpp runs it whatever their types are.
_UNREAD = re.compile(r"general\.(?!architecture$|name$|alignment$).*")


def usual_type(key: str, architecture: str) -> str | None:
    """GGUF's name for the type of a key that llama.cpp knows, such as `UINT32`, or else None."""
    key = re.sub(rf"^{re.escape(architecture)}\.", "model.", key)
    return next((name for name, pattern in _PATTERNS.items() if pattern.fullmatch(key)), None)


def type_faults(metadata: Mapping[str, Any]) -> Iterator[str]:
    architecture = str(metadata.get("general.architecture"))
    for key, value in metadata.items():
        if _UNREAD.fullmatch(key) or (wanted := usual_type(key, architecture)) is None:
            continue
        found, *items = value_types(value)
        is_per_layer = found == "ARRAY" and key.startswith(f"{architecture}.")
        if found != wanted and not is_per_layer:
            yield f"The key {key} is {found}, but llama.cpp needs {wanted}."
        elif key in _ITEM_TYPES and items[0] not in _ITEM_TYPES[key]:
            yield f"The key {key} holds {items[0]}, but llama.cpp needs {_ITEM_TYPES[key][0]}."


_MODELS = ("gpt2", "llama", "gemma4", *ENCODER_MODELS, "rwkv", "plamo2", "hybriddna", "whitespace")
_OTHER_SPLITTERS = (
    *("afmoe", "chameleon", "cohere2moe", "exaone-moe", "gemma4", "glm5", "jais-2", "kimi-k2"),
    *("sarvam-moe", "tiny_aya", "youtu", "granite-embed-multi-97m", "granite-embed-multi-311m"),
)
# Without these, llama.cpp takes id 11 of a byte-level vocabulary, which is a punctuation mark.
_WITHOUT_DEFAULT_IDS = ("gpt2", "gemma4")
_NO_TOKEN = 2**32 - 1  # -1, which many files give for a role that they have no token for


def vocabulary_faults(keys: Mapping[str, Any], rows: int | None) -> Iterator[str]:
    """`keys` are plain values of the right types, and `rows` are the embedding's."""
    model, tokens = keys.get(GGML + "model"), keys.get(GGML + "tokens")
    if model in ("none", "no_vocab"):  # such a model is given ids, as a speech decoder is
        return
    if model is None or not tokens:
        yield f"There is no tokenizer: {GGML}{'model' if model is None else 'tokens'} is missing."
        return
    if model not in _MODELS:
        yield f"llama.cpp has no tokenizer model {model!r:.60}.{suggestion(model, _MODELS)}"
    if model == "gpt2":
        yield from _splitter_faults(keys.get(GGML + "pre"))
    needs_merges = model in ("gpt2", "gemma4") and keys.get(GGML + "pre") != "kimi-k2"
    if needs_merges and not keys.get(GGML + "merges"):
        yield f"The tokenizer is BPE, but {GGML}merges is missing or empty."
    yield from _token_faults(keys, tokens, rows)
    if model in _WITHOUT_DEFAULT_IDS:
        if GGML + "eos_token_id" not in keys:
            yield f"{GGML}eos_token_id is missing, so replies would not end where they should."
        if keys.get(GGML + "add_bos_token") and GGML + "bos_token_id" not in keys:
            yield f"{GGML}add_bos_token is true, but {GGML}bos_token_id is missing."


def _splitter_faults(name: str | None) -> Iterator[str]:
    known = (*SPLITTERS, *_OTHER_SPLITTERS)
    if not name:
        yield f"{GGML}pre is missing, so llama.cpp would split text unlike the model's tokenizer."
    elif name not in known:
        yield f"The pre-tokenizer {name!r:.60} ({GGML}pre) is unknown.{suggestion(name, known)}"


def _token_faults(keys: Mapping[str, Any], tokens: list[str], rows: int | None) -> Iterator[str]:
    size = len(tokens)
    if rows is not None and rows != size:
        yield f"The tokenizer has {size:,} tokens, but the embedding has {rows:,} rows."
    for token, count in Counter(filter(None, tokens)).most_common(1):
        if count > 1:
            yield f"The token {token!r:.60} occurs {count} times, which llama.cpp refuses."
    for key in (GGML + "token_type", GGML + "scores"):
        if key in keys and len(keys[key]) < size:
            yield f"{key} has {len(keys[key]):,} entries for {size:,} tokens."
    for key, value in keys.items():
        if not (key.startswith(GGML) and key.endswith("_token_id")):
            continue
        is_needed = key == GGML + "eos_token_id" or (
            key == GGML + "bos_token_id" and keys.get(GGML + "add_bos_token")
        )
        if value >= size and (is_needed or value != _NO_TOKEN):
            yield f"{key} is {value}, but the tokens' ids end at {size - 1}."


_QUESTION, _ANSWER, _NEXT = "What is a quokka?", "A marsupial.", "Where does it live?"
_TURNS = (("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT))


def rendering_faults(keys: Mapping[str, Any]) -> Iterator[str]:
    """Templates that cannot be rendered. A named one may need more than messages, such as tools."""
    for key, source in keys.items():
        if not (source and (key == TEMPLATE_KEY or key.startswith(TEMPLATE_KEY + "."))):
            continue
        try:
            _conversations(source, keys)
        except Error as error:
            if key == TEMPLATE_KEY or isinstance(error, SourceError):
                yield f"{key} does not render. {error}"


def chat_faults(keys: Mapping[str, Any]) -> Iterator[str]:
    """Ways in which the default template renders, but would make chatting useless."""
    if not (source := keys.get(TEMPLATE_KEY)):
        return
    try:
        prompt, answered, continued = _conversations(source, keys)
    except Error:  # `rendering_faults` says so
        return
    if _QUESTION not in prompt:
        yield f"{TEMPLATE_KEY} leaves the user's message out of the prompt."
        return
    tokens, types = keys.get(GGML + "tokens", []), keys.get(GGML + "token_type", [])
    # Some templates end a reply with the token that opens the next turn.
    ending = answered.partition(_ANSWER)[2]
    between = continued.partition(_ANSWER)[2].partition(_NEXT)[0]
    if any(tokens[i] in ending + between for i in stop_tokens_from_gguf(keys)):
        return
    pairs = enumerate(zip(tokens, types, strict=False))
    if closing := [
        i for i, (token, kind) in pairs if kind == CONTROL and token and token in ending
    ]:
        first = min(closing, key=lambda i: ending.index(tokens[i]))
        yield (
            f"{TEMPLATE_KEY} ends a reply with {tokens[first]!r:.60}, which does not stop "
            f"generation. Set {GGML}eos_token_id or {GGML}eot_token_id to {first}."
        )


def _conversations(source: str, keys: Mapping[str, Any]) -> list[str]:
    """A prompt, then with its answer, and then with a second question.

    Some templates insist on a system message, and some on content that is a list of parts. The
    first of those forms that shows the question is taken.
    """
    tokens = keys.get(GGML + "tokens", [])
    ids = {role: token_id(keys, name, len(tokens)) for role, name in ROLES.items()}
    names = {f"{role}_token": tokens[i] for role, i in ids.items() if i is not None}
    templates = ChatTemplates({"default": source}, {"bos_token": "", "eos_token": ""} | names)

    def render(turns: tuple[tuple[str, str], ...], in_parts: bool) -> str:
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}
            for role, text in turns
        ]
        return templates.render(messages, add_generation_prompt=turns[-1][0] == "user")

    results, failures = [], []
    for opening in ((), (("system", "Be brief."),)):
        for in_parts in (False, True):
            try:
                results.append([render(opening + _TURNS[:end], in_parts) for end in (1, 2, 3)])
            except ArgumentError as error:
                failures.append(error)
    if not results:
        raise failures[0]
    return max(results, key=lambda texts: _QUESTION in texts[0])
