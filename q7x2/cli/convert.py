"""Write a model as a GGUF file, quantized or not."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import q7x2
from q7x2.cli import common
from q7x2.conversion.sizes import parse_size
from q7x2.errors import ArgumentError, Error
from q7x2.io.display import Row, Table, in_units
from q7x2.io.progress import duration
from q7x2.io.terminal import printable

EXAMPLE = """q7x2 convert HuggingFaceTB/SmolLM2-135M-Instruct -o smol-Q4_K_M.gguf --quant Q4_K_M
  q7x2 convert base-model --lora my-adapter -o tuned-Q8_0.gguf --quant Q8_0
  q7x2 convert my-adapter -o adapter.gguf
  q7x2 convert smol-Q4_K_M.gguf -o fixed.gguf --chat-template chat.jinja"""

# A flag sets the parameter of `convert` that has its name. These are the exceptions.
_PARAMETERS = {
    "output": "path",
    "tensor_type": "tensor_types",
    "output_tensor_type": "output_type",
    "token_embedding_type": "embedding_type",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_source(parser)
    common.add_output(parser, "the GGUF file to write; a dry run needs none", required=False)
    add = parser.add_argument
    mix = parser.add_mutually_exclusive_group().add_argument
    mix("--quant", metavar="RECIPE", help="such as Q4_K_M, IQ3_M, Q8_0 or BF16")
    mix("--size", metavar="BYTES", help="the best formats within 91892832, 800MB, 2GiB or 4.5bpw")
    mix("--plan", metavar="FILE", help="the formats that --save-plan wrote")
    add("--save-plan", metavar="FILE", help="write the chosen formats, to edit and reuse")
    add("--mmproj", metavar="OUT", help="also write the vision tower, to this file")
    add("--dry-run", action="store_true", help="list the formats, size, memory, disk and time")
    add("--q7x2-only", action="store_true", help="write it even if llama.cpp would misread it")
    add("--json", action="store_true", help="print JSON")

    add = parser.add_argument_group("adapters").add_argument
    add("--lora", metavar="ADAPTER", help="merge this PEFT folder or GGUF adapter first")
    add("--base", metavar="SOURCE", help="the model of a SOURCE that is a PEFT folder")

    add = parser.add_argument_group("metadata").add_argument
    add(
        "--override-kv",
        metavar="KEY=TYPE:VALUE",
        action="append",
        default=[],
        help="set a key; the type is int, float, bool or str; repeatable",
    )
    add("--chat-template", metavar="FILE", help="Jinja to be the default chat template")

    add = parser.add_argument_group("learning from text").add_argument
    add("--imatrix", metavar="FILE", help="an importance matrix")
    add(
        "--calibrate",
        metavar="TEXT|self",
        action="append",
        help="round with error feedback, on this text (repeatable) or on the model's own; "
        "for an mmproj, on these images",
    )
    add("--text-only", action="store_true", help="add none of the model's own text to the files'")
    add(
        "--rebalance",
        action="store_true",
        help="first fold rotations and channel scales into the weights, which lowers the error and "
        "needs nothing of llama.cpp; implies --calibrate self. The source's adapters, imatrix and "
        "mmproj then no longer fit: the file records that, and q7x2 refuses them, but llama.cpp "
        "does not. Merge an adapter with --lora, and write a tower that fits with --mmproj",
    )
    add("--chunks", metavar="N", type=common.count, help="of 512 tokens; default by the model")
    add("--seed", type=int, default=0, help="for the model's own text")
    common.add_mesh(
        add, "calibrate on several devices, as in data=4; all axes split the work alike"
    )

    add = parser.add_argument_group("formats").add_argument
    add("--pure", action="store_true", help="use the recipe's base format without its mix")
    add(
        "--tensor-type",
        metavar="REGEX=FORMAT",
        action="append",
        default=[],
        help="the format of matching tensors; repeatable, and the first match wins",
    )
    add("--output-tensor-type", metavar="FORMAT", help="the format of the output head")
    add("--token-embedding-type", metavar="FORMAT", help="the format of the embeddings")
    add("--allow-requantize", action="store_true", help="let quantized tensors change format")

    add = parser.add_argument_group("splitting").add_argument
    add("--split-max-tensors", metavar="N", type=common.count, help="tensors in a shard")
    add("--split-max-size", metavar="SIZE", type=size, help="data in a shard: 500M, 4G, 2GiB")


def run(options: argparse.Namespace) -> None:
    from q7x2.conversion import convert
    from q7x2.conversion.options import Options

    if options.output is None and not options.dry_run:
        options.refuse("-o OUT is required, except in a dry run")
    flags = {_PARAMETERS.get(name, name): value for name, value in vars(options).items()}
    del flags["run"], flags["refuse"], flags["json"], flags["quiet"]
    request = Options(**flags, progress=True)
    if (options.quant, options.size, options.plan, options.base) == (None,) * 4:
        request = replace(request, source=_needing_no_recipe(request, options.refuse))
    result = convert.run(request)
    if options.json:
        common.show_json(result.to_dict())
        return
    for part in filter(None, (result, result.mmproj)):
        _show_result(part, options.dry_run)
    if options.dry_run:
        _show_needs(result)


def _needing_no_recipe(request: Any, refuse: Callable[[str], object]) -> Any:
    """The opened source, if it is of a kind that needs none."""
    from q7x2.io.sources import is_peft
    from q7x2.source import open_source

    rule = (
        "one of --quant, --size and --plan is required, unless SOURCE is a PEFT adapter or a GGUF "
        "whose metadata alone changes"
    )
    try:
        source = open_source(request.source, request.lora)
    except Error as error:
        if request.edits_only:
            raise
        return refuse(printable(f"{rule}. {error}"))
    is_edit = source.container.kind == "gguf" and request.edits_only
    return source if is_edit or is_peft(source.container) else refuse(rule)


def _show_needs(result: "q7x2.Conversion") -> None:
    memory, disk = (in_units(size or 0) for size in (result.peak_memory, result.disk_space))
    download = f", and {in_units(result.download)} to download" if result.download else ""
    common.show(f"Needs about {memory} of memory at its peak, {disk} of disk{download}")
    common.show(f"Takes about {duration(result.seconds or 0)} on this machine")


def _show_result(result: "q7x2.Conversion", is_dry_run: bool) -> None:
    if is_dry_run:
        _show_tensors(result)
    first, *others = result.files or ["a GGUF"]
    files = f"{first} and {len(others)} more" if others else first
    common.show(
        f"{'Would write' if is_dry_run else 'Wrote'} {files}: {result.size} bytes "
        f"({result.size / 1e6:,.1f} MB), {result.bits_per_weight:.2f} bits per weight"
    )
    if result.change_kept is not None:
        common.show(f"Share of the adapter's change that survived: {result.change_kept:.1%}")
    if result.kl_divergence is not None:
        common.show(f"KL divergence on held-out tokens: {result.kl_divergence:.4f}")
    if result.output_error is not None:
        common.show(f"Error of the outputs on held-out texts: {result.output_error:.6f}")


def size(text: str) -> int:
    """An argument type: bytes, with or without a unit."""
    try:
        return parse_size(text)
    except ArgumentError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _show_tensors(result: "q7x2.Conversion") -> None:
    from q7x2.quants.formats.table import byte_count

    rows: list[Row] = []
    for name, format in result.formats.items():
        shape, wanted = result.shapes[name], result.fallbacks.get(name)
        label = f"{format} (fallback from {wanted})" if wanted else format
        rows.append(
            (name, " x ".join(map(str, shape)), f"{byte_count(name, format, shape):,}", label)
        )
    common.show(str(Table(rows, align="<>><")))
