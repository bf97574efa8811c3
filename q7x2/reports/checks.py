"""What would stop llama.cpp from using a model's files, besides faults in their values.

It converts no key's type: a count stored as INT32 stops it. It runs some tokenizers that q7x2 does
not, and those are no fault. Templates are checked by rendering short conversations.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import gguf

from q7x2 import tokenizer
from q7x2.arguments import suggestion
from q7x2.errors import ArgumentError, Error, SourceError, UnsupportedError
from q7x2.io import ollama
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container, MappedFile
from q7x2.io.gguf.layout import alignment_of, padded
from q7x2.io.gguf.reader import plain_value
from q7x2.io.gguf.writer import value_types
from q7x2.io.names import EMBEDDING, GGML, layer_of
from q7x2.io.sources import is_mmproj, is_peft
from q7x2.io.spellings import is_beside
from q7x2.lora.gguf_file import read_gguf_adapter
from q7x2.models.families import FAMILIES
from q7x2.reports.model_report import ModelReport
from q7x2.source import Source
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

_MAX_NAME_BYTES, _MAX_AXES = 63, 4  # ggml's limits

_ARCHITECTURES = {
    *gguf.MODEL_ARCH_NAMES.values(),
    *(family.architecture for family in FAMILIES if family.is_in_llama_cpp),
}
_REQUIRED = ("context_length", "embedding_length", "block_count")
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
_MODELS = ("gpt2", "llama", "gemma4", *ENCODER_MODELS, "rwkv", "plamo2", "hybriddna", "whitespace")
_OTHER_SPLITTERS = (
    *("afmoe", "chameleon", "cohere2moe", "exaone-moe", "gemma4", "glm5", "jais-2"),
    *("sarvam-moe", "tiny_aya", "youtu", "granite-embed-multi-97m", "granite-embed-multi-311m"),
)
# Without these, llama.cpp takes id 11 of a byte-level vocabulary, which is a punctuation mark.
_WITHOUT_DEFAULT_IDS = ("gpt2", "gemma4")
_NO_TOKEN = 2**32 - 1  # -1, which many files give for a role that they have no token for
_QUESTION, _ANSWER, _NEXT = "What is a quokka?", "A marsupial.", "Where does it live?"
_TURNS = (("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT))


def faults_of(source: Source, report: ModelReport) -> list[str]:
    """A sentence for each. A folder is judged as the GGUF that it would convert to."""
    container = source.container
    of_tensors = [*(f"Tensor {name!r} is missing." for name in report.missing), *report.problems]
    if container.kind != "gguf":
        return of_tensors + _folder_faults(container, report)
    faults = [*_layout_faults(container), *header_faults(source)]
    if is_mmproj(container):
        return faults + of_tensors
    if not any(type_faults(container.typed_metadata)):
        faults += chat_faults(container.metadata)
    return faults


def _layout_faults(container: Container) -> Iterator[str]:
    """What the format allows, and q7x2 reads, but ggml does not."""
    alignment = alignment_of(container.metadata)
    if alignment & (alignment - 1):
        yield f"general.alignment is {alignment}, but llama.cpp needs a power of two."
    if any(tensor.big_endian for tensor in container.tensors.values()):
        yield "The file is big-endian, so llama.cpp reads it only on a big-endian machine."
    ends: dict[MappedFile, int] = {}
    for name, tensor in container.tensors.items():
        if len(name.encode(errors="replace")) > _MAX_NAME_BYTES or len(tensor.shape) > _MAX_AXES:
            yield f"Tensor {name!r:.200} has a longer name, or more axes, than llama.cpp takes."
        if ends.get(tensor.file, tensor.offset) != tensor.offset:
            yield f"Tensor {name!r:.200} does not follow the one before it, as llama.cpp needs."
            return
        ends[tensor.file] = tensor.offset + padded(tensor.nbytes, alignment)


def _folder_faults(container: Container, report: ModelReport) -> list[str]:
    if container.folder is None or is_peft(container) or not (report.ready and report.vocab_size):
        return []
    try:
        typed = tokenizer.to_gguf(container.folder, report.vocab_size, [])
    except Error as error:
        return [str(error)]
    keys = {key: plain_value(value) for key, value in typed.items()}
    return [*rendering_faults(keys), *chat_faults(keys)]


def header_faults(source: Source) -> list[str]:
    """What would stop llama.cpp from using a GGUF model or adapter, written or not."""
    container, keys = source.container, source.container.metadata
    if wrong_types := list(type_faults(container.typed_metadata)):
        return wrong_types  # the other checks rely on the types
    if is_mmproj(container):
        return []
    faults = list(_architecture_faults(keys))
    try:
        if keys.get("general.type") == "adapter":
            read_gguf_adapter(container)
            return faults
        embedding = source.checkpoint.tensors.get(EMBEDDING)
        rows = embedding.shape[0] if embedding and embedding.shape else None
        faults += [*vocabulary_faults(keys, rows), *rendering_faults(keys)]
        faults += _spelling_faults(source.checkpoint)
        faults += _tensor_faults(source)
    except Error as error:
        faults.append(str(error))
    return faults


def _architecture_faults(keys: Mapping[str, Any]) -> Iterator[str]:
    if (name := keys.get("general.architecture")) is None:
        yield "general.architecture is missing."
    elif name not in _ARCHITECTURES:
        hint = suggestion(name, _ARCHITECTURES)
        yield f"llama.cpp has no architecture {name!r:.60}, as far as the gguf package knows.{hint}"


def _spelling_faults(checkpoint: Checkpoint) -> Iterator[str]:
    """Ollama's own files load in q7x2, but not as they are in llama.cpp."""
    keys, tensors = checkpoint.container.metadata, checkpoint.tensors
    if ollama.keys(keys, tensors) != keys or ollama.tensors(keys, tensors).keys() != tensors.keys():
        yield "Its keys or tensors are as Ollama spells them. Convert it with the recipe COPY."
    if "token_embd.weight" in tensors and (beside := list(filter(is_beside, tensors))):
        yield f"Tensor {beside[0]!r:.200} belongs to a tower, which llama.cpp needs in an mmproj."


def _tensor_faults(source: Source) -> Iterator[str]:
    """Missing, misshapen and unexpected tensors, as far as q7x2 knows the architecture."""
    try:
        bindings = source.bindings
    except UnsupportedError:
        yield from _layer_faults(source.checkpoint)
        return
    except SourceError as error:
        yield str(error)
        return
    yield from bindings.faults
    for name in bindings.foreign_biases:
        yield f"llama.cpp refuses a {bindings.family.architecture} model that has {name!r}."


def _layer_faults(checkpoint: Checkpoint) -> Iterator[str]:
    """What shows in a model of any architecture."""
    keys = checkpoint.container.metadata
    architecture = keys.get("general.architecture")
    required = [f"{architecture}.{name}" for name in _REQUIRED]
    yield from (f"The key {key:.100} is missing." for key in required if key not in keys)
    layers = {layer for layer in map(layer_of, checkpoint.tensors) if layer is not None}
    count = keys.get(required[-1])
    if layers and isinstance(count, int) and max(layers) >= count:
        yield f"{required[-1]:.100} is {count}, but there are tensors of layer {max(layers)}."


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
