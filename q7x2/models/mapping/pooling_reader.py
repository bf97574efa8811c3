"""Reading sentence-transformers' files as GGUF keys and tensors."""

import re
from collections.abc import Callable, Iterator, Mapping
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
from q7x2.io.spellings import SCORE
from q7x2.io.tensor import Tensor, slice_reader
from q7x2.io.text import optional_json, read_json
from q7x2.models.mapping.family import Rule
from q7x2.models.mapping.pooling import (
    ACTIVATIONS,
    BODY_CONFIG,
    CAUSAL,
    GEMMA_EMBEDDING,
    LABELS,
    MAX_LENGTH,
    MODE_FLAG,
    MODEL_CONFIG,
    MODES,
    OWN,
    RANK,
    RERANKING,
    TEMPLATE,
    TYPE,
    UNSUPPORTED,
    YES_NO,
    conversation,
    dense_widths,
)
from q7x2.tokenizer.folder import FolderCodec
from q7x2.tokenizer.settings import Settings as TokenizerSettings
from q7x2.tokenizer.settings import read_templates

_BODIES = ("Transformer", "BERT", "RoBERTa", "XLMRoBERTa", "CamemBERT")  # the last four are older
# The prompt that Qwen3-Reranker was trained on, with the default instruction of its model card.
_QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)

Modules = list[tuple[str, Path]]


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
        found, is_ranking = {TYPE: RANK, LABELS: YES_NO}, True
        found[TEMPLATE] = None if modules else _QWEN3_TEMPLATE
    if is_causal and not (modules or is_ranking):
        return {}

    body = _settings(min(folder.glob("sentence_*_config.json"), default=folder / BODY_CONFIG))
    model = _settings(root / MODEL_CONFIG)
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
        numbers = [number for number, *names in MODES.values() if asked[0] in names]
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
    found[UNSUPPORTED] = ", ".join(lacking) or None
    return {gguf.full_name(key): value for key, value in found.items() if value is not None}


def has_files(folder: Path) -> bool:
    return (folder / MODULES).is_file()


def tensors(
    folder: Path, gguf: Settings, stored: Mapping[str, Tensor], head: Tensor | None
) -> tuple[dict[str, Tensor], list[Rule]]:
    """The tensors that follow pooling and are not among the `stored` ones, and rules for them."""
    found, modules = dict[str, Tensor](), _modules(folder)[1]
    rules = [Rule("cls.output.*", SCORE + "*")] if gguf.flag(CAUSAL, True) else []
    paths = [path for kind, path in modules if kind == "Dense"]
    for number, path in enumerate(paths[: len(dense_widths(gguf))], FIRST_DENSE):
        rules.append(Rule(f"{DENSE}{number}.*", f"{path.name}/linear.*"))
        weights = open_safetensors(path).tensors
        found |= {f"{path.name}/{name}": Tensor.stored(each) for name, each in weights.items()}
    if gguf.items(LABELS, []) != YES_NO or not gguf.flag(CAUSAL, True):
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
        if (activation := re.sub(r"^torch\..*\.", "", name)) not in ACTIVATIONS:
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


def _is_qwen3_reranker(folder: Path, gguf: Settings) -> bool:
    """Its first folders are those of a language model. As in llama.cpp's converter, names tell."""
    if gguf.prefix != RERANKING or _modules(folder)[1]:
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
        ids = [known.get(name, rows) for name in YES_NO]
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
            key for key in pooling.values if key.startswith(MODE_FLAG) and pooling.flag(key, False)
        ]
        asked = [key.removeprefix(MODE_FLAG) for key in flags]
    return asked or ["mean"]
