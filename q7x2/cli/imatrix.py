"""Collect an importance matrix from sample text, or merge or show existing ones."""

import argparse
from pathlib import Path

import q7x2
from q7x2.cli import common, texts
from q7x2.errors import warn
from q7x2.io.atomic import check_target
from q7x2.io.paths import expand_home

EXAMPLE = """q7x2 imatrix HuggingFaceTB/SmolLM2-135M-Instruct -f wiki.train.txt -o imatrix.gguf
  q7x2 imatrix mmproj-F16.gguf --image cat.jpg --image receipt.png -o tower.imatrix.gguf
  q7x2 imatrix prose.gguf --merge code.gguf -o both.gguf
  q7x2 imatrix both.gguf --show"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    texts.add_text(parser, required=False)
    common.add_output(parser, "the GGUF file to write", required=False)
    add = parser.add_argument
    add("--calibrate", metavar="TEXT|self", dest="texts", action="append", help="the same as -f")
    add("--seed", type=int, default=0, help="for -f self, with which the model writes the text")
    add("--image", metavar="FILE", action="append", help="measure the vision tower; repeatable")
    add("--image-max-tokens", metavar="N", type=common.count, help="for each image")
    add("--process-output", action="store_true", help="collect output.weight too")
    add("--resume", action="store_true", help="continue a stopped run, or extend OUT")
    add(
        "--save-every",
        metavar="SECONDS",
        type=float,
        default=60,
        help="how often to save progress to OUT.resume; default 60",
    )
    add(
        "--merge", metavar="FILE", action="append", help="add FILE to the matrix SOURCE; repeatable"
    )
    add(
        "--show",
        action="store_true",
        help="print statistics of the result, or of the matrix SOURCE",
    )
    add("--json", action="store_true", help="print those statistics as JSON")
    parser.set_defaults(refuse=parser.error)


def run(options: argparse.Namespace) -> None:
    from q7x2.reports.imatrix_report import report_of_imatrix

    shows, writes = options.show or options.json, options.texts or options.merge or options.image
    if options.image and (options.texts or options.merge or options.resume):
        options.refuse("--image measures a tower alone, without -f, --merge or --resume")
    if options.image and (options.quant or options.lora or options.process_output):
        options.refuse("--quant, --lora and --process-output do not apply to a tower")
    if options.texts and options.merge:
        options.refuse("-f collects from a model and --merge joins matrices; do one at a time")
    if writes and not options.output:
        options.refuse("-o OUT is required")
    if not writes and (options.output or not shows):
        options.refuse("give -f TEXT or --merge FILE to write a matrix, or --show to print one")

    if writes and Path(options.output).suffix.lower() == ".dat":
        warn(
            f"{options.output} will hold GGUF, despite its name. Programs that read only the "
            "older .dat format will refuse it. Prefer a name that ends in .gguf."
        )
    if options.texts:
        imatrix = _collect(options)
    elif options.image:
        imatrix = _collect_from_images(options)
    else:
        paths = [options.source, *(options.merge or ())]
        if writes:
            check_target(options.output, overwrite=options.overwrite, inputs=paths)
        imatrix = q7x2.Imatrix().merge(*map(q7x2.Imatrix.load, paths))
        if writes:
            imatrix.save(options.output, overwrite=options.overwrite)
    report = report_of_imatrix(imatrix, options.output or options.source, check=False)
    if writes:
        common.note(
            f"Wrote {options.output}: {len(imatrix)} tensors, {imatrix.chunk_count} chunks of "
            f"{imatrix.chunk_size} tokens from {', '.join(imatrix.datasets) or 'unnamed text'}"
        )
        if report.coverage:
            common.note(report.coverage)
    if options.json:
        header = {key: getattr(imatrix, key) for key in ("datasets", "chunk_count", "chunk_size")}
        common.show_json(header | {"tensors": [row._asdict() for row in imatrix.statistics()]})
    elif options.show:
        common.show(str(report))


def _collect_from_images(options: argparse.Namespace) -> "q7x2.Imatrix":
    check_target(
        options.output, overwrite=options.overwrite, inputs=[options.source, *options.image]
    )
    imatrix = q7x2.collect_image_imatrix(
        common.load_tower(options.source, options),
        options.image,
        max_tokens=options.image_max_tokens,
        datasets=[Path(image).name for image in options.image],
        progress=True,
    )
    imatrix.save(options.output, overwrite=options.overwrite)
    return imatrix


def _collect(options: argparse.Namespace) -> "q7x2.Imatrix":
    from q7x2.calibration.collection import collect_streamed
    from q7x2.calibration.imatrix_job import Snapshots
    from q7x2.calibration.self_text import SELF, own_chunks
    from q7x2.calibration.text import as_whole_texts
    from q7x2.io.resume import digest, fingerprint
    from q7x2.io.sources import open_container
    from q7x2.lora.reading import adapter_files
    from q7x2.models.mapping.previewing import check_before_download

    check_before_download(options.source)
    adapter = [] if options.lora is None else adapter_files(options.lora)
    with open_container(options.source) as source:
        inputs = [*options.texts, *source.files, source.folder or options.source, *adapter]
        check_target(options.output, overwrite=options.overwrite or options.resume, inputs=inputs)
        weights = [digest(file) for file in (*source.files, *adapter)]
        settings = source.metadata if source.folder else None  # a GGUF's are in its file
    snapshots = Snapshots(
        options.output,
        fingerprint([weights, settings, (options.quant or "").upper()], sort_keys=True),
        options.save_every,
        resume=options.resume,
        overwrite=options.overwrite,
        inputs=inputs,
    )
    earlier = None
    if options.resume and (path := snapshots.latest()):
        earlier = snapshots.load(path)
        common.note(f"Resuming from {path}, after {earlier.chunk_count} chunks.")
    elif options.resume:
        common.note("There is nothing to resume, so this run starts at the first chunk.")
    tokenizer = q7x2.load_tokenizer(options.source)
    chunks = None if options.texts == [SELF] else texts.read_chunks(options, tokenizer)
    with common.open_model(options, expand_home(options.output).parent) as model:
        if chunks is None:
            chunks = own_chunks(
                model, tokenizer, options.chunks, options.ctx, options.seed, progress=True
            )
        if model.spec.pooling is not None:
            chunks = as_whole_texts(tokenizer, chunks, chunks.shape[1])[:, 0]
        imatrix = collect_streamed(
            model,
            chunks,
            snapshots.round_size,
            datasets=[Path(text).name for text in options.texts],
            process_output=options.process_output,
            resume=earlier,
            after_round=snapshots.update,
            progress=True,
        )
    snapshots.finish(imatrix)
    return imatrix
