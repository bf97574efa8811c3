"""The ways in which a vocabulary spells bytes and the starts of words as printable text."""

import re

from gguf.vocab import bytes_to_unicode

SPACE = "▁"  # SentencePiece's mark for a space
GEMMA4_TURN_END = "<turn|>"  # the token that tells Gemma 4's vocabulary from Gemma 3's
FAIRSEQ_TOKENS = ("<s>", "<pad>", "</s>", "<unk>")  # the first ids of RoBERTa and XLM-R
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE keeps the visible Latin-1 characters and moves the other bytes to U+0100 onwards.
BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}


def raw_bytes(token: str) -> bytes:
    """The bytes of a token that stands for itself, even if they are not UTF-8."""
    return token.encode(errors="surrogateescape")


def byte_level_bytes(token: str) -> bytes:
    """The bytes of a byte-level BPE token."""
    try:
        return bytes(BYTE_OF_LETTER[letter] for letter in token)
    except KeyError:
        return raw_bytes(token)


def sentencepiece_bytes(token: str) -> bytes:
    """The bytes of a SentencePiece token."""
    if match := BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(match[1])
    return raw_bytes(token.replace(SPACE, " "))
