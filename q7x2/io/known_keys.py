"""Every key of the settings files of transformers, peft and sentence-transformers, placed.

A key is applied, harmless, or refused by name. Tests hold the tables to the libraries' classes.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings


class Keys(NamedTuple):
    """The keys of one kind of file.

    Attributes:
        applied: Those that q7x2 reads and honours.
        harmless: Those that change no result.
        refused: The others, each with the values, besides null, at which it changes nothing.
    """

    applied: Collection[str] = ()
    harmless: Collection[str] = ()
    refused: Mapping[str, tuple[Any, ...]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self.applied or key in self.harmless or key in self.refused

    def check(self, settings: Settings, remedy: str = "") -> None:
        """Raise for a refused key that would change the result."""
        for key, neutral in self.refused.items():
            if (value := settings.values.get(key)) is not None and value not in neutral:
                problem = f"{settings.origin} sets {key} to {value!r:.60}, which q7x2 lacks."
                raise UnsupportedError(f"{problem} {remedy}".strip())


# A model's config.json
MODEL_CONFIG = Keys()


# tokenizer_config.json
TOKENIZER_CONFIG = Keys()


# generation_config.json
GENERATION_CONFIG = Keys()


# PEFT's adapter_config.json
ADAPTER_CONFIG = Keys()


# sentence-transformers' files
SENTENCE_CONFIG = Keys()
