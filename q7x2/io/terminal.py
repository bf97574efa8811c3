"""Text from a model, made safe for a terminal."""

import re

_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)  # C0 and C1 controls, bidirectional overrides, surrogates


def printable(text: str) -> str:
    """`text` with terminal control codes and surrogates escaped. Newline and tab are kept."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
