"""Small tokenizers of every kind, and llama.cpp as their judge."""

import functools
import json
import random

import gguf
import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre
from tokenizers.processors import TemplateProcessing

import q7x2.tokenizer
from q7x2.errors import warn

TEXTS = [
    "",
    " ",
    "Hello world",
    " leading and trailing  ",
    "I'm sure they'RE late, and we'll wait. DON'T!",
    "1234567 + 89 = 3.14159, ٣٤٥ and ½²",
    "one\n\n0\n\n\n  two\r\n\tthree\u00a0four\u2003 five",
    "def f(x):\n    return x['k'] // 2  # path/to/\n\n        $a<=b^c|d~e",
    "camelCaseHTTPServer snake_case",
    "naïve café, 日本語のテキスト, привет, 🙂👩‍👩‍👧",
    "<s>a</s> b<think>c <|tool|>",
]
MARKS = "e\u0301te\u0301 नमस्ते"

# As published in each family's tokenizer.json.
_TAIL = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_C = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_A = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
_B = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
PATTERNS = {
    "llama-bpe": _C + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _TAIL,
    "qwen2": _C + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _TAIL,
    "qwen35": (
        _C + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _TAIL
    ),
    "gpt-4o": f"{_A}{_C}?|{_B}{_C}?" + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL,
    "tekken": f"{_A}|{_B}" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL,
}
PATTERNS["smaug-bpe"] = PATTERNS["llama-bpe"]
BYTE_LEVEL = ["gpt-2", "smollm", *PATTERNS]
KINDS = [*BYTE_LEVEL, "llama2", "gemma3", "gemma4"]


def _saying_notes(function):
    """`function` as its callers use it: its notes become warnings."""

    def saying(*arguments):
        result = function(*arguments, notes := [])
        warn(*notes)
        return result

    return saying


from_folder = _saying_notes(q7x2.tokenizer.from_folder)
from_gguf = _saying_notes(q7x2.tokenizer.from_gguf)
stop_tokens_from_folder = _saying_notes(q7x2.tokenizer.stop_tokens_from_folder)
to_gguf = _saying_notes(q7x2.tokenizer.to_gguf)
write_folder = _saying_notes(q7x2.tokenizer.write_folder)


def texts(count=100):
    """TEXTS, and seeded splices of them."""
    rng, whole = random.Random(0), "".join(TEXTS)
    starts = [rng.sample(range(len(whole)), 4) for _ in range(count)]
    return TEXTS + ["".join(whole[i : i + 7] for i in some) for some in starts]


def _trained(splitter, size, alphabet):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, show_progress=False, max_token_length=6
    )
    tokenizer.train_from_iterator([*TEXTS[:-1], MARKS], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [tuple(pair) for pair in model["merges"]]


@functools.cache
def spec_of(kind):
    to_letters = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    if kind in BYTE_LEVEL:
        # Trained with no splitting, so that merges cross every boundary that a splitter could miss.
        tokens, merges = _trained(to_letters, 600, pre.ByteLevel.alphabet())
        options = {"ignore_merges": kind in ("llama-bpe", "tekken")}
    else:
        lines = [pre.Split(Regex(r"\n+"), "isolated")] if kind == "gemma4" else []
        spaces = pre.Metaspace(prepend_scheme="never", split=False)
        tokens, merges = _trained(pre.Sequence([spaces, *lines]), 220, [])
        merges = [pair for pair in merges if "🙂" not in "".join(pair)]
        tokens = [f"<0x{byte:02X}>" for byte in range(256)] + [t for t in tokens if "🙂" not in t]
        options = {"byte_fallback": True, "unk_token": "<unk>"}
    special = ["<unk>", "<s>", "</s>"]
    vocab = {token: i for i, token in enumerate(special + tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, **options))

    if kind in BYTE_LEVEL:
        tokenizer.decoder = decoders.ByteLevel()
        if kind == "smaug-bpe":  # as Granite 4 spells it: what does not match is removed
            cuts = [pre.Split(Regex(PATTERNS[kind]), "removed", invert=True), to_letters]
        elif kind in PATTERNS:
            cuts = [pre.Split(Regex(PATTERNS[kind]), "isolated"), to_letters]
        else:
            cuts = [pre.Digits(True)] * (kind == "smollm") + [pre.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre.Sequence(cuts)
    else:
        prefix = [normalizers.Prepend("▁")] * (kind == "llama2")
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        if not prefix:
            tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    if kind == "llama-bpe" or kind not in BYTE_LEVEL:
        tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(special + ["<turn|>"] * (kind == "gemma4"))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "<|tool|>")])
    return tokenizer.to_str()


def save(kind, folder, **config):
    """Save a tokenizer of this kind with these settings, and return it as `tokenizers` loads it."""
    (folder / "tokenizer.json").write_text(spec_of(kind), encoding="utf-8")
    settings = {"bos_token": "<s>", "eos_token": "</s>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer.from_str(spec_of(kind))


def edit(path, **changes):
    """Set keys of a JSON file, which need not exist."""
    old = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(old | changes))


class LlamaCpp:
    """llama.cpp's tokenizer for some GGUF metadata."""

    def __init__(self, metadata, folder):
        self.api = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
        path = folder / "vocabulary.gguf"
        writer = gguf.GGUFWriter(path, "llama")
        for key, value in metadata.items():
            if type(value) is int:
                writer.add_uint32(key, value)
            elif isinstance(value, np.ndarray) and value.dtype == np.uint8:
                writer.add_array(key, value.tobytes())
            else:
                value = value.tolist() if isinstance(value, np.ndarray) else value
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        self.model = self.api.Llama(str(path), vocab_only=True, verbose=False, n_ctx=16, n_batch=16)

    def encode(self, text, add_special=True, parse_special=True):
        return self.model.tokenize(text.encode(), add_special, parse_special)

    def stop_tokens(self):
        vocab = self.api.llama_model_get_vocab(self.model.model)
        ids = range(self.model.n_vocab())
        return tuple(i for i in ids if self.api.llama_vocab_is_eog(vocab, i))
