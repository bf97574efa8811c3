"""The rules by which processors choose the size that an image is shown to a tower in.

Each rule has `layout(size, unit, max_tokens)`. There `unit` is the side in pixels of the square
that becomes one token, and `max_tokens`, if given, replaces the processor's own limit.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from q7x2.errors import ArgumentError
from q7x2.io.display import counted

_LONGEST_TILED_EDGE = 4096  # transformers holds an image to this, whatever the settings say


class Size(NamedTuple):
    """In Pillow's order."""

    width: int
    height: int


class Layout(NamedTuple):
    """How an image becomes the views that a tower runs on, which are all of one size.

    Attributes:
        resizes: The sizes that the image is given in turn, before it is cut.
        view: The size of a view.
        tiles: How many tiles across and down the image is cut into, if any. They come first, row
            by row, and the last view is always the whole image.
    """

    resizes: tuple[Size, ...]
    view: Size
    tiles: Size = Size(0, 0)

    @property
    def view_count(self) -> int:
        return math.prod(self.tiles) + 1


@dataclass(frozen=True)
class Tiles:
    """Scale the longer edge to `longest_edge`, stretch to whole square tiles, and cut them out."""

    tile: int
    longest_edge: int
    is_split: bool

    def layout(self, size: Size, unit: int, max_tokens: int | None) -> Layout:
        per_view = (self.tile // unit) ** 2
        edge = min(self.longest_edge, _LONGEST_TILED_EDGE)
        for shorter in (edge, *range((edge - 1) // self.tile * self.tile, 0, -self.tile)):
            layout = self._layout_at(size, shorter)
            if max_tokens is None or layout.view_count * per_view <= max_tokens:
                return layout
        raise ArgumentError(f"An image takes at least {per_view} tokens, not {max_tokens}.")

    def _layout_at(self, size: Size, edge: int) -> Layout:
        view = Size(self.tile, self.tile)
        width, height = _with_longer_edge(size, edge)
        if size.width >= size.height:  # the shorter edge is made even
            scaled = Size(width, max(height + height % 2, 1))
        else:
            scaled = Size(max(width + width % 2, 1), height)
        if not self.is_split:
            return Layout((scaled,), view)
        stretched = _with_longer_edge(scaled, math.ceil(max(scaled) / self.tile) * self.tile)
        tiles = Size(*(max(math.ceil(side / self.tile), 1) for side in stretched))
        if tiles == (1, 1):
            return Layout((scaled,), view)
        return Layout((scaled, Size(*(count * self.tile for count in tiles))), view, tiles)

    def describe(self, unit: int) -> str:
        whole = f"the whole image in {self.tile} x {self.tile} pixels"
        tiles = f", and tiles of that size from a longer edge of {self.longest_edge:,}"
        return f"{whole}{tiles * self.is_split}; {counted((self.tile // unit) ** 2, 'token')} each"


@dataclass(frozen=True)
class PixelRange:
    """Keep the image's size to the nearest token, unless its area is outside these limits."""

    least: int
    most: int

    def layout(self, size: Size, unit: int, max_tokens: int | None) -> Layout:
        most = self.most if max_tokens is None else max_tokens * unit**2
        least, area = min(self.least, most), math.prod(size)
        units = Size(*(round(side / unit) for side in size))
        if math.prod(units) * unit**2 < least:
            growth = math.sqrt(least / area)
            units = Size(*(math.ceil(side * growth / unit) for side in size))
            if max_tokens is None:  # the processor lets this pass its upper limit
                return _whole(units, unit)
        if math.prod(units) * unit**2 > most:
            excess = math.sqrt(area / most)
            units = Size(*(max(math.floor(side / excess / unit), 1) for side in size))
        return _whole(Size(*(min(count, max_tokens or count) for count in units)), unit)

    def describe(self, unit: int) -> str:
        return (
            f"at its own size, within {self.least // unit**2:,} to {self.most // unit**2:,} tokens"
        )


@dataclass(frozen=True)
class TokenBudget:
    """Scale the image, up or down, to the largest size that takes at most this many tokens."""

    tokens: int

    def layout(self, size: Size, unit: int, max_tokens: int | None) -> Layout:
        tokens = max_tokens or self.tokens
        growth = math.sqrt(tokens * unit**2 / math.prod(size))
        units = Size(*(math.floor(growth * side / unit) for side in size))
        if min(units) == 0:  # a thin strip becomes one line of tokens
            line = min(max(size) // min(size), tokens)
            units = Size(line, 1) if size.width > size.height else Size(1, line)
        return _whole(units, unit)

    def describe(self, unit: int) -> str:
        return f"scaled to at most {counted(self.tokens, 'token')}"


Sizing = Tiles | PixelRange | TokenBudget


def _with_longer_edge(size: Size, edge: int) -> Size:
    """The other edge is rounded down, by the same arithmetic as in transformers."""
    ratio = size.width / size.height
    return Size(edge, int(edge / ratio)) if ratio >= 1 else Size(int(edge * ratio), edge)


def _whole(units: Size, unit: int) -> Layout:
    return Layout((), Size(units.width * unit, units.height * unit))
