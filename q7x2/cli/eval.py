"""Measure perplexity, and KL divergence from a reference model."""

import argparse
import dataclasses
import math
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import q7x2
from q7x2.cli import common, texts
from q7x2.errors import ArgumentError
from q7x2.io.display import Row, Table

if TYPE_CHECKING:
    import numpy as np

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
}
_COLUMNS = ("perplexity", "kl_divergence", "kl_divergence_p99", "top_agreement")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser, several=True)
    texts.add_text(parser, required=True)
    parser.add_argument(
        "--reference", metavar="SOURCE", help="a model to compare with, loaded as it is stored"
    )
    parser.add_argument("--json", action="store_true", help="print JSON; a list for several")


def run(options: argparse.Namespace) -> None:
    from q7x2.inference.evaluation import evaluate_streamed
    from q7x2.inference.layered import open_streamed

    chunks = _shared_chunks(options)
    with ExitStack() as opened:
        reference = None
        if options.reference is not None:
            stored = open_streamed(options.reference, dtype=options.dtype, mesh=options.mesh)
            reference = opened.enter_context(stored)
        each = (argparse.Namespace(**vars(options), source=source) for source in options.sources)
        models = [opened.enter_context(common.open_model(own)) for own in each]
        results = evaluate_streamed(models, chunks, reference, progress=True)

    reports = [
        {"source": source, "size": _size(source, options)}
        | {key: value for key, value in dataclasses.asdict(result).items() if value is not None}
        for source, result in zip(options.sources, results, strict=True)
    ]
    if options.json:
        plain = [{key: _json_value(value) for key, value in each.items()} for each in reports]
        if len(plain) == 1:  # programs may rely on getting just the fields of an Evaluation
            del plain[0]["source"], plain[0]["size"]
        common.show_json(plain if len(plain) > 1 else plain[0])
        return
    first = results[0]
    common.show(f"{first.tokens:,} tokens scored in {first.chunks:,} chunks of {options.ctx}")
    if len(reports) == 1:
        common.show(str(_figures_of_one(reports[0])))
        return
    if first.reference_perplexity is not None:
        perplexity = _figure(reports[0], "reference_perplexity")
        common.show(f"The reference {options.reference} has a perplexity of {perplexity}")
    common.show(str(_figures_of_several(reports)))


def _shared_chunks(options: argparse.Namespace) -> "np.ndarray":
    """The text in the first source's ids, which must be the same tokens to the other models."""
    from q7x2.inference.evaluation import check_same_tokens
    from q7x2.models.mapping.previewing import check_before_download

    first, *others = options.sources
    for source in filter(None, (*options.sources, options.reference)):
        check_before_download(source)
    chunks = texts.read_chunks(options, tokenizer := q7x2.load_tokenizer(first))
    if options.reference is not None:
        check_same_tokens(tokenizer, q7x2.load_tokenizer(options.reference), chunks)
    for other in others:
        try:
            check_same_tokens(tokenizer, q7x2.load_tokenizer(other), chunks)
        except ArgumentError:
            message = f"{other} has another vocabulary than {first}. Evaluate them one at a time."
            raise ArgumentError(message) from None
    return chunks


def _size(source: str, options: argparse.Namespace) -> int | None:
    """The bytes of a source's files, unless what is scored is not as they store it."""
    from q7x2.io.sources import open_container

    if options.quant is not None:
        return None
    with open_container(source) as container:
        return sum(file.size for file in container.opened)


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
    keys = [key for key in _COLUMNS if key in reports[0]]
    rows: list[Row] = [
        (
            report["source"],
            "" if report["size"] is None else f"{report['size'] / 1e6:,.1f}",
            *(_figure(report, key) for key in keys),
        )
        for report in reports
    ]
    return Table(rows, ("source", "MB", *(_ROWS[key][0].strip() for key in keys)), align="<>")
