"""Translating a model's pooling between sentence-transformers' files, GGUF keys and its spec."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from q7x2 import tokenizer
from q7x2.errors import SourceError, UnsupportedError
from q7x2.io import known_keys
from q7x2.io.model_files import MODULES, file_names, listed_modules, safetensors_files
from q7x2.io.names import DENSE, FIRST_DENSE
from q7x2.io.safetensors import open_safetensors
from q7x2.io.settings import Settings
from q7x2.io.spellings import SCORE, is_sequence_classifier
from q7x2.io.tensor import Tensor, slice_reader
from q7x2.io.text import optional_json, read_json
from q7x2.models.mapping.family import Has, Rule
from q7x2.models.spec import ModelSpec, Pooling
from q7x2.tokenizer.folder import FolderCodec
from q7x2.tokenizer.settings import Settings as TokenizerSettings
from q7x2.tokenizer.settings import read_templates

LABELS = "classifier.output_labels"
TYPE, RANK = "pooling_type", 4  # llama.cpp's key, and its value for a classifier
CLASSIFIER_TYPE, MEAN, FIRST = "classifier.pooling_type", 1, 2  # what ModernBERT's classifier gets
GEMMA_EMBEDDING = "gemma-embedding"  # the one architecture in which llama.cpp has Dense modules
CAUSAL, TEMPLATE = "attention.causal", "tokenizer.chat_template.rerank"
OWN = "q7x2.embedding."
MAX_LENGTH, _UNSUPPORTED = OWN + "max_length", OWN + "unsupported"
# Each mode's number in GGUF, its name in sentence-transformers, and its flag in older versions.
_MODES: dict[Any, tuple[int, str, str]] = {
    "mean": (MEAN, "mean", "mean_tokens"),
    "first": (FIRST, "cls", "cls_token"),
    "last": (3, "lasttoken", "lasttoken"),
}
_FLAG = "pooling_mode_"
_LIMITS, _PROMPTS = "sentence_bert_config.json", "config_sentence_transformers.json"
_POOLING_FOLDER = "1_Pooling"
_BODIES = ("Transformer", "BERT", "RoBERTa", "XLMRoBERTa", "CamemBERT")  # the last four are older
# Their names in jax.nn, and in torch.nn.
_ACTIVATIONS = {name.lower(): name for name in ("Identity", "Tanh", "ReLU", "Sigmoid", "SiLU")}
_BIDIRECTIONAL = re.compile("Bidirectional|BiModel|BiForMNTP|EncoderModel")  # in a class's name

# The one decoder that llama.cpp reranks with. It gives the softmax of the classifier's outputs.
_RERANKING = "qwen3."
_YES_NO = ["yes", "no"]
# The prompt that Qwen3-Reranker was trained on, with the default instruction of its model card.
_QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)

Modules = list[tuple[str, Path]]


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
        is_padded = len(names := labels(config)) == 1 and gguf.prefix == _RERANKING
        found = {TYPE: RANK, LABELS: _YES_NO if is_padded else names}
        if isinstance(padding := config.values.get("pad_token_id"), int):
            found[OWN + "padding_id"] = padding
    return {gguf.full_name(key): value for key, value in found.items()}


def keys(folder: Path | None, gguf: Settings) -> dict[str, Any]:
    """The GGUF keys for a folder's pooling. `gguf` has those that its config.json gave.

    An encoder without sentence-transformers' files gets what that library would give it: the mean.
    """
    assert folder is not None
    root, modules = _modules(folder)
    kinds, is_causal = [kind for kind, _ in modules], gguf.flag(CAUSAL, True)
    is_ranking = gguf.count(TYPE, 0, least=0) == RANK
    found: dict[str, Any] = {}
    if "LogitScore" in kinds or (is_causal and not is_ranking and _is_qwen3_reranker(folder, gguf)):
        found, is_ranking = {TYPE: RANK, LABELS: _YES_NO}, True
        found[TEMPLATE] = None if modules else _QWEN3_TEMPLATE
    if is_causal and not (modules or is_ranking):
        return {}

    body = _settings(min(folder.glob("sentence_*_config.json"), default=folder / _LIMITS))
    model = _settings(root / _PROMPTS)
    known_keys.SENTENCE_BODY_CONFIG.check(body)
    known_keys.SENTENCE_CONFIG.check(model)
    prompt = model.section("prompts").values.get(str(model.values.get("default_prompt_name")))
    prompt = prompt if isinstance(prompt, str) else ""
    lacking = list(_lacking(folder, modules, body, is_causal, is_ranking))
    found |= _text_keys(folder, body, gguf) | {OWN + "prompt": prompt or None}
    if not is_ranking:
        pooling = next((_read(path) for kind, path in modules if kind == "Pooling"), None)
        asked = _asked_modes(pooling) if pooling else ["mean"]
        if prompt and pooling and not pooling.flag("include_prompt", True):
            lacking.append("pooling that leaves out the prompt")
        numbers = [number for number, *names in _MODES.values() if asked[0] in names]
        if len(asked) > 1 or not numbers:
            lacking.append(f"pooling by {' and '.join(asked):.100}")
        found |= {} if lacking else _dense_keys(modules, gguf, lacking)
        found[TYPE] = numbers[0] if numbers else 0
        found[OWN + "dimensions"] = model.count("truncate_dim", None)
        # llama.cpp scales vectors by default, so only the opposite needs a key.
        found[OWN + "normalize"] = None if "Normalize" in kinds else False
    elif is_causal and not found.get(TEMPLATE) and tokenizer.vocabulary_file(folder):
        found |= _pair_keys(folder, found, is_plain=bool(body.values))
    found["tokenizer.chat_templates"] = ["rerank"] if found.get(TEMPLATE) else None
    found[_UNSUPPORTED] = ", ".join(lacking) or None
    return {gguf.full_name(key): value for key, value in found.items() if value is not None}


def has_files(folder: Path) -> bool:
    return (folder / MODULES).is_file()


def without_keys(gguf: Settings) -> dict[str, Any]:
    """A GGUF's keys without those that `keys` gives. A classifier keeps its type."""
    stale: tuple[str, ...] = OWN, gguf.full_name(DENSE)
    stale += () if gguf.count(TYPE, 0, least=0) == RANK else (gguf.full_name(TYPE),)
    return {key: value for key, value in gguf.values.items() if not key.startswith(stale)}


def tensors(
    folder: Path, gguf: Settings, stored: Mapping[str, Tensor], head: Tensor | None
) -> tuple[dict[str, Tensor], list[Rule]]:
    """The tensors that follow pooling and are not among the `stored` ones, and rules for them."""
    found, modules = dict[str, Tensor](), _modules(folder)[1]
    rules = [Rule("cls.output.*", SCORE + "*")] if gguf.flag(CAUSAL, True) else []
    paths = [path for kind, path in modules if kind == "Dense"]
    for number, path in enumerate(paths[: len(_dense_widths(gguf))], FIRST_DENSE):
        rules.append(Rule(f"{DENSE}{number}.*", f"{path.name}/linear.*"))
        weights = open_safetensors(path).tensors
        found |= {f"{path.name}/{name}": Tensor.stored(each) for name, each in weights.items()}
    if gguf.items(LABELS, []) != _YES_NO or not gguf.flag(CAUSAL, True):
        return found, rules

    def as_two_rows(source: Tensor, read: Callable[[], np.ndarray]) -> Tensor:
        def padded() -> np.ndarray:
            rows = read().astype(np.float32)
            return np.pad(rows, ((0, 2 - len(rows)), (0, 0)))

        return Tensor("F32", (2, source.shape[-1]), padded, source.sources)

    if (score := stored.get(name := SCORE + "weight")) is None:
        if head and len(head.shape) == 2:
            rows = head.shape[0]
            found[name] = as_two_rows(head, lambda: slice_reader(head)(_answers(folder, rows)))
    elif score.shape[:-1] == (1,):
        found[name] = as_two_rows(score, score.floats)
    return found, rules


def spec(gguf: Settings, has: Has, is_encoder: bool) -> Pooling | None:
    """A model's `Pooling`. An encoder always has one, and a decoder if it embeds or reranks."""
    number, unsupported = gguf.count(TYPE, 0, least=0), str(gguf.values.get(_UNSUPPORTED, ""))
    mode = next((mode for mode, (own, *_) in _MODES.items() if own == number), None)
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
            yes_no=names == _YES_NO,
            template=str(gguf.values.get(TEMPLATE, "")),
            separators=tuple(_counts(gguf, OWN + "separators")),
            padding_id=gguf.count(OWN + "padding_id", None, least=-1),
            **shared,
        )
    if not (is_encoder or mode or unsupported) and gguf.flag(CAUSAL, True):
        return None
    widths = _dense_widths(gguf)
    usual = ["identity"] * len(widths) if gguf.prefix == f"{GEMMA_EMBEDDING}." else []
    activations = gguf.items(OWN + "dense_activations", usual)
    if len(widths) != len(activations) or not set(map(str, activations)) <= _ACTIVATIONS.keys():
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
    if lacking := values.get(_UNSUPPORTED):
        yield f"This model's results need {lacking}, which the file would lack."
    if OWN + "dense_activations" in values:
        yield "llama.cpp would not apply this model's Dense modules."
    if dimensions := values.get(OWN + "dimensions"):
        yield f"llama.cpp would not cut vectors to this model's truncate_dim of {dimensions}."
    is_headless = prefix == "nomic-bert." or values.get(prefix + CAUSAL, True)
    if is_new and values.get(prefix + TYPE) == RANK and is_headless and prefix != _RERANKING:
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


def weight_files(
    pooling: Pooling | None, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
    """The tensors of the model's body, and those of each Dense module by its file's path."""
    body, found = dict(tensors), {}
    for number, _ in enumerate(pooling.dense if pooling else (), FIRST_DENSE):
        names = {f"linear.{kind}": f"{DENSE}{number}.{kind}" for kind in ("weight", "bias")}
        own = {new: body.pop(old) for new, old in names.items() if old in body}
        found[f"{number}_Dense/model.safetensors"] = own
    return body, found


def files(pooling: Pooling | None, width: int, names: Collection[str]) -> dict[str, Any]:
    """The content of each of sentence-transformers' JSON files, by its path in a folder.

    `names` are those of the model's tensors.
    """
    if pooling is None:
        return {}
    if pooling.unsupported:
        raise UnsupportedError(
            f"This model's results need {pooling.unsupported}, which the folder would lack. "
            "Write a plain safetensors file instead."
        )
    body: dict[str, Any] = {}
    if pooling.max_length or pooling.lowercase:
        body = {"max_seq_length": pooling.max_length, "do_lower_case": pooling.lowercase}
    if pooling.chat:
        output = "logits" if pooling.labels else "last_hidden_state"
        text = {"method": "forward", "method_output_name": output}
        body["modality_config"] = {"text": text, "message": text | {"format": pooling.chat}}
        body["module_output_name"] = "scores" if pooling.labels else "token_embeddings"
        options = {"add_generation_prompt": pooling.generation_prompt}
        body["processing_kwargs"] = {"chat_template": options}
    model: dict[str, Any] = {"truncate_dim": pooling.dimensions} if pooling.dimensions else {}
    if pooling.prompt:
        model |= {"prompts": {"default": pooling.prompt}, "default_prompt_name": "default"}
    found: dict[str, Any] = {name: x for name, x in ((_LIMITS, body), (_PROMPTS, model)) if x}
    if pooling.labels:
        return found
    kinds = ["Transformer", "Pooling", *["Dense"] * len(pooling.dense)]
    found[MODULES] = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{kind}" if i else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for i, kind in enumerate(kinds + ["Normalize"] * pooling.normalize)
    ]
    inputs = width
    for number, (outputs, activation) in enumerate(pooling.dense, FIRST_DENSE):
        found[f"{number}_Dense/config.json"] = {
            "in_features": inputs,
            "out_features": outputs,
            "bias": f"{DENSE}{number}.bias" in names,
            "activation_function": f"torch.nn.{_ACTIVATIONS[activation]}",
        }
        inputs = outputs
    flags = {_FLAG + flag: mode == pooling.mode for mode, (*_, flag) in _MODES.items()}
    return found | {f"{_POOLING_FOLDER}/config.json": {"word_embedding_dimension": width} | flags}


def _modules(folder: Path) -> tuple[Path, Modules]:
    """sentence-transformers' folder, and each module's class and folder, without the body.

    Its first versions kept the body in a subfolder. A class of another package keeps its full name.
    """
    is_nested = folder.name.startswith("0_") and (folder.parent / MODULES).is_file()
    root = folder.parent if is_nested else folder
    named = [
        (re.sub(r"^sentence_transformers\..*\.", "", kind), root / name)
        for kind, name in listed_modules(root)
    ]
    return root, [(kind, path) for kind, path in named if kind not in (*_BODIES, "Dropout")]


def _lacking(
    folder: Path, modules: Modules, body: Settings, is_causal: bool, is_ranking: bool
) -> Iterator[str]:
    """The modules, outputs and code that the folder asks for, and that q7x2 does not have."""
    kinds = [kind for kind, _ in modules]
    order = "|LogitScore" if is_ranking else "|Pooling( Dense)*( Normalize)?"
    if not re.fullmatch(order, " ".join(kinds)):
        absent = "" if is_ranking or "Pooling" in kinds else " without Pooling"
        yield f"the modules {' then '.join(kinds):.200}{absent}"
        return
    for kind, path in modules:
        if kind == "Normalize":
            known_keys.NORMALIZE_CONFIG.check(_settings(path / "config.json"))
    for name in ("text", "message"):
        output = body.section("modality_config").section(name).values.get("method_output_name")
        if output not in (None, "logits" if is_ranking else "last_hidden_state"):
            yield f"the output {output!r:.60}"
            return
    # Such code often removes the causal mask, and nothing else in the folder tells.
    config = _settings(folder / "config.json")
    own = config.section("auto_map").values.get("AutoModel")
    if own and is_causal and not is_ranking and "is_causal" not in config:
        yield f"the code of {str(own).rpartition('--')[2]:.80}, or is_causal in config.json"


def _text_keys(folder: Path, body: Settings, gguf: Settings) -> dict[str, Any]:
    """How texts are prepared. From version 5.4, the limit is the tokenizer's."""
    limit = _settings(folder / "tokenizer_config.json").values.get("model_max_length")
    is_limit = isinstance(limit, int | float) and 0 < limit < gguf.count("context_length", 1 << 30)
    options = body.section("processing_kwargs")
    if unknown := [
        f"{section}.{key}"
        for section in ("common", "text", "chat_template")
        for key in options.section(section).values
        if f"{section}.{key}" not in known_keys.PROCESSING_KWARGS
    ]:
        raise UnsupportedError(f"{options.origin} sets {unknown[0]:.60}, which q7x2 lacks.")
    limit = body.count("max_seq_length", int(limit or 0) if is_limit else None)
    modalities, chat = body.section("modality_config"), options.section("chat_template")
    format = modalities.section("message").text("format", "flat")
    return {
        MAX_LENGTH: options.section("text").count("max_length", limit),
        OWN + "lowercase": body.flag("do_lower_case", False) or None,
        OWN + "chat": format if "message" in modalities else None,
        OWN + "generation_prompt": chat.flag("add_generation_prompt", False) or None,
    }


def _pair_keys(folder: Path, found: Mapping[str, Any], is_plain: bool) -> dict[str, Any]:
    """How a decoder reads a query and a document: in its chat template, or one after the other."""
    format, source = found[OWN + "chat"], read_templates(folder).get("default", "")
    has_roles = all(re.search(f"[\"']{role}[\"']", source) for role in ("query", "document"))
    if not (format or is_plain) and has_roles:
        format = "structured" if re.search(r"content\[0\]|\.type|[\"']type", source) else "flat"
    if not format:
        codec = FolderCodec(TokenizerSettings(folder, []))
        return {OWN + "separators": codec.between_texts() or None}
    messages = conversation(format, found[OWN + "prompt"], "{query}", "{document}")
    template = tokenizer.from_folder(folder, []).render_chat(
        messages, add_generation_prompt=bool(found[OWN + "generation_prompt"])
    )
    if "{query}" not in template or "{document}" not in template:
        raise SourceError(f"The chat template in {folder} leaves out the query or the document.")
    return {OWN + "chat": format, TEMPLATE: template}


def _dense_keys(modules: Modules, gguf: Settings, lacking: list[str]) -> dict[str, Any]:
    """llama.cpp applies EmbeddingGemma's two plain matrices, so those get no key of q7x2's own."""
    found, activations, is_plain = dict[str, Any](), [], gguf.prefix == f"{GEMMA_EMBEDDING}."
    for number, path in enumerate((path for kind, path in modules if kind == "Dense"), FIRST_DENSE):
        if not (path.is_dir() and safetensors_files(file_names(path))):
            lacking.append(f"the weights of {path.name} in safetensors")
            return {}
        known_keys.DENSE_CONFIG.check(config := _read(path))
        name = config.text("activation_function", "tanh")
        if (activation := re.sub(r"^torch\..*\.", "", name)) not in _ACTIVATIONS:
            lacking.append(f"a Dense module with the activation {name:.60}")
            return {}
        activations.append(activation)
        is_plain &= activation == "identity" and not config.flag("bias", True)
        found[f"{DENSE}{number}_feat_in"] = config.count("in_features")
        found[f"{DENSE}{number}_feat_out"] = config.count("out_features")
    if is_plain and len(activations) == 2:
        width = gguf.count("embedding_length")
        if found[f"{DENSE}{FIRST_DENSE + 1}_feat_out"] == width:
            return found
    return found | {OWN + "dense_activations": activations or None}


def _dense_widths(gguf: Settings) -> list[int]:
    names = (f"{DENSE}{number}_feat_out" for number in count(FIRST_DENSE))
    return [gguf.count(name) for name in takewhile(gguf.__contains__, names)]


def _counts(gguf: Settings, key: str) -> list[int]:
    return [gguf.at(index).count(key, least=0) for index in range(len(gguf.items(key, [])))]


def _is_qwen3_reranker(folder: Path, gguf: Settings) -> bool:
    """Its first folders are those of a language model. As in llama.cpp's converter, names tell."""
    if gguf.prefix != _RERANKING or _modules(folder)[1]:
        return False
    card = path.read_bytes() if (path := folder / "README.md").is_file() else b""
    names = folder.resolve().name, _settings(folder / "config.json").values.get("_name_or_path")
    return b"# qwen3-reranker" in card.lower() or "qwen3-reranker" in str(names).lower()


def _answers(folder: Path, rows: int) -> np.ndarray:
    """The ids of the tokens for yes and no. A model may have only the first."""
    if path := dict(_modules(folder)[1]).get("LogitScore"):
        known_keys.LOGIT_SCORE_CONFIG.check(config := _read(path))
        ids = [config.count("true_token_id", least=0)]
        ids += [config.count("false_token_id", least=0)] if "false_token_id" in config else []
    else:
        known = FolderCodec(TokenizerSettings(folder, [])).ids
        ids = [known.get(name, rows) for name in _YES_NO]
    if max(ids) >= rows:
        raise SourceError(f"{folder} is a reranker, but has no tokens for its answers, yes and no.")
    return np.array(ids)


def _read(module: Path) -> Settings:
    return Settings(read_json(path := module / "config.json"), str(path))


def _settings(path: Path) -> Settings:
    """The settings in a file that a folder may lack."""
    return Settings(optional_json(path), str(path))


def _asked_modes(pooling: Settings) -> list[str]:
    """The modes by name. The vectors of several are joined."""
    if pooling.is_list("pooling_mode"):
        asked = list(map(str, pooling.items("pooling_mode")))
    elif "pooling_mode" in pooling:
        asked = [pooling.text("pooling_mode")]
    else:
        flags = [
            key for key in pooling.values if key.startswith(_FLAG) and pooling.flag(key, False)
        ]
        asked = [key.removeprefix(_FLAG) for key in flags]
    return asked or ["mean"]
