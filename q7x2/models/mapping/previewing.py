"""Refusing a model on the Hub that cannot run, before its weights are downloaded."""

import warnings

from q7x2.io.checkpoint import Checkpoint
from q7x2.io.paths import StrPath
from q7x2.io.sources import needs_download, open_headers
from q7x2.models.mapping.bindings import bind


def check_before_download(source: StrPath) -> None:
    """Raise what binding the source would. A path, or a model in the cache, is not opened."""
    if needs_download(source):
        quietly = warnings.catch_warnings(action="ignore")  # loading it gives them
        with open_headers(source, tokenizer=False) as container, quietly:
            bind(Checkpoint(container)).check_complete()
