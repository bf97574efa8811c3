"""Report what is inside a model or an importance matrix."""

import argparse
from typing import Any

import q7x2
from q7x2.cli import common

EXAMPLE = """q7x2 inspect model-Q4_K_M.gguf --check
  q7x2 inspect HuggingFaceTB/SmolLM2-135M-Instruct --metadata --tensors"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser)
    add = parser.add_argument
    add("--check", action="store_true", help="exit 1 if llama.cpp could not use the file")
    add("--metadata", action="store_true", help="list every key, with its type and value")
    add("--tensors", action="store_true", help="list every tensor, with its type and shape")
    add("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    is_listing = options.metadata or options.tensors
    fields, texts = _listings(options) if is_listing else ({}, [])
    failures = []
    if options.check or not is_listing:
        report = q7x2.describe(options.source, check=options.check, progress=True)
        fields, texts = report.to_dict() | fields, [*texts, str(report)]
        failures = report.check.failures if report.check else []
    if options.json:
        common.show_json(fields)
    else:
        common.show("\n\n".join(texts))
    if failures:
        more = f" The report has {len(failures) - 1} more." if len(failures) > 1 else ""
        common.note(f"error: The check failed. {failures[0]}{more}")
    return int(bool(failures))


def _listings(options: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """The lists that were asked for, as fields of JSON and as text."""
    from q7x2.io.sources import open_headers
    from q7x2.reports import listing

    fields, texts = {}, []
    with open_headers(options.source, tokenizer=False) as container:
        if options.metadata:
            fields["metadata"] = listing.key_entries(container)
            texts.append(str(listing.key_table(fields["metadata"])))
        if options.tensors:
            fields["tensors"] = listing.tensor_entries(container)
            texts.append(str(listing.tensor_table(fields["tensors"])))
    return fields, texts
