import pytest

from q7x2.conversion.sizes import parse_size
from q7x2.errors import ArgumentError


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (7, 7),
        ("91892832", 91_892_832),
        ("800MB", 800_000_000),
        (" 800 mb ", 800_000_000),
        ("500M", 500_000_000),
        ("4G", 4_000_000_000),
        ("4.1GB", 4_100_000_000),
        ("2GiB", 2_147_483_648),
        ("1.5KiB", 1536),
        ("12B", 12),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1G", "1,5G", "1.500", "4Q", "4iB", "G", 0, 1.5, True])
def test_what_is_no_size(text):
    with pytest.raises(ArgumentError, match="size"):
        parse_size(text)
