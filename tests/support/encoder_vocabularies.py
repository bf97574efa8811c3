"""Small tokenizers of BERT, RoBERTa and XLM-R, in the files that those models first had."""

import functools
import io
import json

import sentencepiece
from transformers import AutoTokenizer

from q7x2.tokenizer.interface import encode_inputs
from tests.support.vocabularies import MARKS, TEXTS, edit, spec_of, texts

# llama.cpp and transformers agree on these,
COMMON = [
    *texts(20),
    MARKS,
    "a\x07b\u200bc\ufffdd\u2028e \t\n ",
    "x" * 100,
    "[CLS] a[MASK]b [SEP][UNK]",
    "İstanbul ß ##c",
    "ＡＢＣ ﬁ ① ｶ",
]
# but for some kinds of vocabulary, not on these.
VARIED = [
    *COMMON,
    "x" * 101,
    "a\x00b\x85c",
    "한국어 텍스트",
    "a <mask> b<pad> <unk>",
    "＜s＞ a ▁b ▁",
]


@functools.cache
def _unigram_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS[:-1], MARKS, "<> []"]),
        model_writer=model,
        vocab_size=140,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def save_bare(kind, folder, **settings):
    """Save a tokenizer with no tokenizer.json. `kind` is the model's type."""
    edit(folder / "config.json", model_type=kind)
    edit(folder / "tokenizer_config.json", **settings)
    if kind == "bert":
        letters = sorted(set("".join(VARIED[:-1]).replace("語", "")) - set("\0\n\r"))
        letters = [letter for letter in letters if not letter.isspace()]
        words = ["hello", "Hello", "world", "cafe", "café", "lead", "##ing", "##", "xx", "##xx"]
        special = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokens = [*special, *letters, *(f"##{letter}" for letter in letters), *words]
        (folder / "vocab.txt").write_text("\n".join(tokens) + "\n", encoding="utf-8")
    elif kind == "xlm-roberta":
        (folder / "sentencepiece.bpe.model").write_bytes(_unigram_model())
    else:
        model = json.loads(spec_of("gpt-2"))["model"]
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *list(model["vocab"])[3:], "<mask>"]
        (folder / "vocab.json").write_text(json.dumps({t: i for i, t in enumerate(tokens)}))
        merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
        (folder / "merges.txt").write_text("#version: 0.2\n" + merges, encoding="utf-8")


def save_whole(kind, folder, **settings):
    """Save a tokenizer as transformers does, with tokenizer.json."""
    save_bare(kind, folder, **settings)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)


def assert_encodes_as(tokenizer, oracle, lengths=(None, 4, 12, 13)):
    """Texts and pairs get the ids and token types that transformers gives, at each length."""
    assert [tokenizer.encode(text) for text in VARIED] == oracle(VARIED).input_ids
    for seconds in (None, VARIED[::-1], VARIED):
        whole = oracle(VARIED, seconds).input_ids
        for length in lengths:
            theirs = oracle(VARIED, seconds, truncation=length is not None, max_length=length)
            types = theirs.get("token_type_ids", [[0] * len(ids) for ids in theirs.input_ids])
            cut = [ids != full for ids, full in zip(theirs.input_ids, whole, strict=True)]
            expected = list(zip(theirs.input_ids, types, cut, strict=True))
            assert encode_inputs(tokenizer, VARIED, seconds, max_length=length) == expected
