"""Measure perplexity, and KL divergence from a reference model."""

import argparse
import dataclasses
import math
from typing import TYPE_CHECKING, Any

import q7x2
from q7x2.cli import common
from q7x2.errors import ArgumentError
from q7x2.io.display import Row, Table, counted

if TYPE_CHECKING:
    from q7x2.source import Source

Report = dict[str, Any]  # a source, its size, and the fields of its Evaluation

EXAMPLE = "q7x2 eval m-Q4_K_M.gguf m-Q8_0.gguf -f wiki.test.txt --reference m-BF16.gguf --chunks 16"

# The label and the number format of each field of an Evaluation.
_ROWS = {
    "perplexity": ("perplexity", ".4f"),
    "reference_perplexity": ("reference perplexity", ".4f"),
    "perplexity_ratio": ("perplexity ratio", ".4f"),
    "kl_divergence": ("KL divergence", ".6f"),
    "kl_divergence_median": ("  median", ".6f"),
    "kl_divergence_p99": ("  99th percentile", ".6f"),
    "kl_divergence_max": ("  maximum", ".6f"),
    "top_agreement": ("same top token", ".2%"),
    "draft_agreement": ("draft agreement", ".2%"),
    "reference_draft_agreement": ("reference draft agreement", ".2%"),
}
_COLUMNS = ("perplexity", "kl_divergence", "kl_divergence_p99", "top_agreement", "draft_agreement")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, several=True)
    common.add_text(parser, required=True)
    parser.add_argument(
        "--reference", metavar="SOURCE", help="a model to compare with, loaded as it is stored"
    )
    parser.add_argument("--json", action="store_true", help="print JSON; a list for several")


def run(options: argparse.Namespace) -> None:
    from q7x2.inference.evaluation import evaluate_all
    from q7x2.inference.load import open_streamed
    from q7x2.source import open_source

    sources = [open_source(location, options.lora) for location in options.sources]
    stored = None if options.reference is None else open_source(options.reference)
    chunks = _shared_chunks(sources, stored, options)
    reference = open_streamed(stored, None, options.dtype, options.mesh) if stored else None
    models = [open_streamed(source, **common.model_settings(options)) for source in sources]
    results = evaluate_all(models, chunks, reference, progress=True)
    reports = [
        # With --quant, what is scored is not what the files store.
        {"source": location, "size": None if options.quant else _size(source)}
        | {key: value for key, value in dataclasses.asdict(result).items() if value is not None}
        for location, source, result in zip(options.sources, sources, results, strict=True)
    ]
    if options.json:
        plain = [{key: _json_value(value) for key, value in each.items()} for each in reports]
        if len(plain) == 1:  # programs may rely on getting just the fields of an Evaluation
            del plain[0]["source"], plain[0]["size"]
        common.show_json(plain if len(plain) > 1 else plain[0])
        return
    first = results[0]
    tokens, chunks = counted(first.tokens, "token"), counted(first.chunks, "chunk")
    common.show(f"{tokens} scored in {chunks} of {options.ctx}")
    if len(reports) == 1:
        common.show(str(_figures_of_one(reports[0])))
        return
    if first.reference_perplexity is not None:
        perplexity = _figure(reports[0], "reference_perplexity")
        common.show(f"The reference {options.reference} has a perplexity of {perplexity}")
    if first.reference_draft_agreement is not None:
        common.show(f"Its draft agreement is {_figure(reports[0], 'reference_draft_agreement')}")
    common.show(str(_figures_of_several(reports)))


def _shared_chunks(
    sources: list["Source"], reference: "Source | None", options: argparse.Namespace
) -> Any:
    """The text in the first source's ids, which must be the same tokens to the other models."""
    from q7x2.inference.evaluation import check_same_tokens

    for source in filter(None, (*sources, reference)):
        source.bindings.complete()
    tokenizer, cutting = sources[0].tokenizer, (options.texts, options.ctx, options.chunks)
    chunks = q7x2.text_chunks(tokenizer, *cutting, parse_special=options.parse_special)
    if reference is not None:
        check_same_tokens(tokenizer, reference.tokenizer, chunks)
    for location, other in zip(options.sources[1:], sources[1:], strict=True):
        try:
            check_same_tokens(tokenizer, other.tokenizer, chunks)
        except ArgumentError:
            message = f"{location} has another vocabulary than {options.sources[0]}."
            raise ArgumentError(f"{message} Evaluate them one at a time.") from None
    return chunks


def _size(source: "Source") -> int:
    return sum(file.size for file in source.container.opened)


def _json_value(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _figure(report: Report, key: str) -> str:
    style, error = _ROWS[key][1], report.get(f"{key}_error")
    return f"{report[key]:{style}}" + ("" if error is None else f" +/- {error:{style}}")


def _figures_of_one(report: Report) -> Table:
    rows: list[Row] = [("source", report["source"])]
    if report["size"] is not None:
        rows.append(("size", f"{report['size']:,} bytes"))
    rows += [(label, _figure(report, key)) for key, (label, _) in _ROWS.items() if key in report]
    return Table(rows)


def _figures_of_several(reports: list[Report]) -> Table:
    keys = [key for key in _COLUMNS if any(key in report for report in reports)]
    rows: list[Row] = [
        (
            report["source"],
            "" if report["size"] is None else f"{report['size'] / 1e6:,.1f}",
            *(_figure(report, key) if key in report else "" for key in keys),
        )
        for report in reports
    ]
    return Table(rows, ("source", "MB", *(_ROWS[key][0].strip() for key in keys)), align="<>")
