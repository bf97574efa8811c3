"""Sizes in bytes, as people write them."""

import re
from fractions import Fraction

from q7x2.arguments import checked_count
from q7x2.errors import ArgumentError

_SIZE = re.compile(
    r"(?P<number>\d{1,20}(\.\d{1,20})?)\s*((?P<prefix>[KMGT])(?P<binary>i)?)?B?",
    re.ASCII | re.IGNORECASE,
)
_BITS_PER_WEIGHT = re.compile(r"\s*(\d{1,2}(?:\.\d{1,9})?)\s*bpw\s*", re.ASCII | re.IGNORECASE)
_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def byte_budget(size: int | str, weights: int) -> int:
    """`parse_size`, which also takes `4.5bpw`: the whole file's bits for each of the `weights`."""
    if isinstance(size, str) and (match := _BITS_PER_WEIGHT.fullmatch(size)):
        return int(Fraction(match[1]) * weights / 8)
    return parse_size(size)


def parse_size(size: int | str) -> int:
    """Bytes from `91892832`, `800MB` or `800M` (powers of 1000), or `2GiB` (powers of 1024)."""
    if not isinstance(size, str):
        return checked_count("A size in bytes", size)
    match = _SIZE.fullmatch(size.strip())
    # "1.500" with no unit is more likely grouped digits than a byte and a half.
    if match and (match["prefix"] or "." not in match["number"]):
        base = 1024 if match["binary"] else 1000
        unit = base ** _POWERS[(match["prefix"] or "").upper()]
        if count := int(Fraction(match["number"]) * unit):
            return count
    raise ArgumentError(
        f"{size!r:.60} is not a size above zero. Write it as 91892832, 800MB, 1.5G or 2GiB."
    )
