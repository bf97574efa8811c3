"""Every format, by name."""

from q7x2.errors import UnsupportedError
from q7x2.quants.format import Format
from q7x2.quants.formats import expanded, foreign
from q7x2.quants.formats.ggml import GGUF_FORMATS

_EXPANDED = {format.name: format for format, _ in expanded.EXPANSIONS.values()}


def get_format(name: str) -> Format:
    """The format called `name`, in any letter case."""
    key = str(getattr(name, "name", name)).upper()  # the gguf package's enum works too
    if (found := GGUF_FORMATS.get(key) or _EXPANDED.get(key) or foreign.parse(key)) is None:
        raise UnsupportedError(f"Unknown format {name!r}. Choose from {', '.join(GGUF_FORMATS)}.")
    return found
