"""The patterns that split text into words before byte-level BPE merges them.

A GGUF does not store its pattern (its "pre-tokenizer"), but only a name in `tokenizer.ggml.pre`.
"""

from dataclasses import dataclass
from typing import Any

from q7x2.errors import UnsupportedError


@dataclass(frozen=True)
class Splitter:
    """Regular expressions that split text, each applied to the pieces from the one before.

    The text between matches becomes pieces too.
    """

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a piece that is a token is emitted without merging
    add_bos: bool = False  # the default of `add_bos_token`


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}{1,3}"


def _uncased(word: str, number: str, symbols: str = _SYMBOLS) -> str:
    return rf"{_SUFFIX}|{_LEAD}{word}|{number}|{symbols}[\r\n]*|{_BLANKS}"


def _cased(
    suffix: str, number: str, upper: str = _UPPER, lower: str = _LOWER, ends: str = "/"
) -> str:
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{number}|{_SYMBOLS}[\r\n{ends}]*|{_BLANKS}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_LLAMA3 = _uncased(r"\p{L}+", _DIGITS)
_QWEN2 = _uncased(r"\p{L}+", _DIGIT)
_UPPER_BUT_HAN, _LOWER_BUT_HAN = (rf"{each[:-1]}&&[^\p{{Han}}]]" for each in (_UPPER, _LOWER))
_KIMI = r"[\p{Han}]+|" + _cased(f"{_SUFFIX}?", _DIGITS, _UPPER_BUT_HAN, _LOWER_BUT_HAN, ends="")
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_ASCII_MARK = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~]"""
_DEEPSEEK3 = (
    rf"{_ASCII_MARK}[A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}"
)
# Ranges are escaped where an editor's Unicode normalization could change them.
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (  # as DeepSeek's tokenizer lists them
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _HAN_AND_HANGUL,
)

# Each splitter's names in GGUF. All are read, and the first is the one that is written.
_NAMES = {
    Splitter((_GPT2,)): (
        "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling "
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe modern-bert"
    ),
    Splitter((_DIGIT, _GPT2)): (
        "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2"
    ),
    Splitter((_LLAMA3,), ignore_merges=True, add_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano"
    ),
    Splitter((_LLAMA3,)): "smaug-bpe dbrx chatglm-bpe",
    Splitter((_LLAMA3,), ignore_merges=True): "glm4",
    Splitter((_QWEN2,)): (
        "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan kormo f2llmv2 solar-open grok-2 "
        "bailingmoe bailingmoe2 llada-moe"
    ),
    Splitter((_uncased(r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+"),)): "qwen35",
    Splitter((_cased(f"{_SUFFIX}?", _DIGITS),)): "gpt-4o llama4 kanana2 minimax-m2 talkie",
    Splitter((_cased("", _DIGIT),), ignore_merges=True, add_bos=True): "tekken pixtral",
    Splitter((_KIMI,)): "kimi-k2",
    Splitter((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")): "default",
    Splitter((r"[\p{P}\$\+<=>\^~\|`]+", _GPT2, "[0-9][0-9][0-9]")): "falcon",
    Splitter((*_DEEPSEEK, r"\p{N}+")): "deepseek-llm",
    Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, _DIGIT)): "deepseek-coder",
    Splitter((_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)): "deepseek-v3 hunyuan-dense joyai-llm",
    Splitter((_BLOOM,)): "bloom poro-chat gpt3-finnish",
    Splitter((_BLOOM, _DIGIT)): "viking",
    Splitter((rf"{_SUFFIX}|{_LEAD}\p{{L}}+|{_DIGIT}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_BLANKS}",)): (
        "seed-coder"
    ),
    Splitter((_DIGITS, _uncased(r"\p{L}+", r"\p{N}+")), ignore_merges=True): "minicpm5",
    Splitter((_QWEN2.removeprefix(f"{_SUFFIX}|"),)): "ufakzeka",
    Splitter((r"\p{N}+", r"(?=(\d{3})+(?!\d))")): "superbpe",
}
SPLITTERS = {name: splitter for splitter, names in _NAMES.items() for name in names.split()}

# Other spellings of the same patterns, found in published tokenizers.
_RESPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _SUFFIX,
    "'(?i:[sdmt]|ll|ve|re)": _SUFFIX,
    r"\p{N}{1}": _DIGIT,
    r"|[.,!?…。，、।۔،])]": r"|.,!?…。，、।۔،)]",
    r"|\s*[\r\n]|": r"|\s*[\r\n]+|",
}


def recognise(steps: list[dict[str, Any]], ignore_merges: bool) -> str:
    """Name the splitter that cuts text as these steps of a `tokenizer.json` do."""
    *cuts, last = steps
    patterns = [_pattern(step) for step in cuts]
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        patterns.append(None)
    elif last["use_regex"]:
        patterns.append(_GPT2)
    if patterns == [*_DEEPSEEK, _DIGIT]:  # its vocabulary joins no digits, so runs split alike
        return "deepseek-llm"
    names = [name for name, known in SPLITTERS.items() if list(known.patterns) == patterns]
    if not names:
        raise UnsupportedError(
            f"No known GGUF pre-tokenizer splits text as tokenizer.json's does: {steps!r:.600}."
        )
    return min(names, key=lambda name: SPLITTERS[name].ignore_merges != ignore_merges)


def _pattern(step: dict[str, Any]) -> str | None:
    """The regular expression that one step splits by, or None if it does something else."""
    match step:
        case {"type": "Digits", "individual_digits": individual}:
            return _DIGIT if individual else r"\p{N}+"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": behavior}:
            for other, usual in _RESPELLINGS.items():
                pattern = pattern.replace(other, usual)
            # Keeping only the matches loses nothing when the pattern matches every character.
            keeps_all = behavior == "Removed" and step["invert"] and pattern.endswith(r"|\s+")
            if behavior == "Isolated" or keeps_all:
                return pattern
    return None
