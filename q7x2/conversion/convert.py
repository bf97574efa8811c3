"""`convert`: check the options, then plan, calibrate and write."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from q7x2.calibration.images import round_tower
from q7x2.calibration.imatrix import Imatrix
from q7x2.conversion.calibrate import Calibration, calibration_keys
from q7x2.conversion.contents import only_describes
from q7x2.conversion.estimate import check_room, disk_needs, estimate, warn_of_room
from q7x2.conversion.inputs import Opened, open_inputs
from q7x2.conversion.mmproj import mmproj_formats, mmproj_keys
from q7x2.conversion.options import FormatRequest, Options, TensorTypes, type_patterns
from q7x2.conversion.overrides import Overrides
from q7x2.conversion.plan import Plan, encoded_tensors, make_plan, report
from q7x2.conversion.plan_file import check_plan_target, write_plan
from q7x2.conversion.write import Conversion, plan_files, summarize, write_files
from q7x2.errors import ArgumentError, warn
from q7x2.io.atomic import check_target
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.gguf.writer import Shard
from q7x2.io.interrupts import keeping_interrupts
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.sources import is_mmproj, needs_download
from q7x2.io.tensor import Tensor
from q7x2.models.vision.bindings import bind_tower


def convert(
    source: StrPath,
    path: StrPath | None = None,
    quant: str | None = None,
    imatrix: Imatrix | StrPath | None = None,
    *,
    size: int | str | None = None,
    plan: StrPath | None = None,
    save_plan: StrPath | None = None,
    calibrate: StrPath | Iterable[StrPath] | None = None,
    chunks: int | None = None,
    seed: int = 0,
    pure: bool = False,
    tensor_types: TensorTypes = (),
    output_type: str | None = None,
    embedding_type: str | None = None,
    allow_requantize: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    split_max_tensors: int | None = None,
    split_max_size: int | str | None = None,
    progress: bool = False,
    mmproj: StrPath | None = None,
    rebalance: bool = False,
    lora: StrPath | None = None,
    base: StrPath | None = None,
    override_kv: Overrides = (),
    chat_template: StrPath | None = None,
) -> Conversion:
    """Write a model as GGUF, one tensor at a time. The files appear whole or not at all.

    Args:
        source: A safetensors folder, a Hub id, or a GGUF file of any architecture. A PEFT
            folder is written as a GGUF adapter.
        path: The file to write. Shards are named after it: `model-00001-of-00003.gguf`.
            A dry run needs none.
        quant: One of llama-quantize's recipes, such as `Q4_K_M` (the default), `BF16` or `COPY`.
            The default is F32 for an adapter, and `COPY` if only a GGUF's metadata is to change.
        imatrix: An importance matrix, or the path of one.
        size: Instead of a recipe, the best formats within `91892832` bytes, `"800MB"` or
            `"4.5bpw"`. Without `imatrix` or `calibrate`, it implies `calibrate="self"`.
        plan: Instead of a recipe, a file of formats that `save_plan` wrote.
        save_plan: Where to write the chosen formats, in a dry run too.
        calibrate: Round with error feedback, learning from these text files, or from the
            model's own samples with `"self"`. A stopped run continues when it is repeated.
            For a source that is an mmproj, these are image files.
        chunks: How many chunks of 512 tokens to calibrate on. The default follows from the
            model's widths and experts: 32 to 64 on a CPU, and up to 1,024 on an accelerator.
        seed: The random seed of the model's own samples.
        pure: Give every matrix the recipe's base format. Otherwise a recipe gives some
            matrices more bits.
        tensor_types: Formats by a regex of the tensor's name, such as `{"attn_v": "Q8_0"}`.
            The first match wins.
        output_type: The format of the output head.
        embedding_type: The format of the token embeddings.
        allow_requantize: Let tensors that are quantized already change format.
        dry_run: Return the formats, the size, and the memory and disk that a run needs, but write
            no model. Weights are neither downloaded nor run, except to save the plan for a `size`.
        overwrite: Replace existing files. An input is never replaced.
        split_max_tensors: Write shards of at most this many tensors.
        split_max_size: Write shards of at most this much tensor data, such as `"4G"`.
        progress: Show a progress bar on standard error.
        mmproj: Also write a folder's vision tower, to this file. It is in floats if the recipe is,
            and otherwise in Q8_0.
        rebalance: Before rounding, rotate and scale the weights in ways that keep the model's
            function and lower the error. It implies `calibrate="self"` if no text is given. The
            source's adapters, imatrix and mmproj do not fit the result.
        lora: An adapter to merge into the weights first: a PEFT folder or a GGUF adapter.
        base: For a source that is a PEFT folder, the model that it was trained on. By default,
            the one that its adapter_config.json names.
        override_kv: Keys to set, such as `{"general.name": "Tiny"}`, or in llama-quantize's
            spelling, `["general.name=str:Tiny"]`.
        chat_template: A file of Jinja, to be the default chat template.

    Returns:
        The files that were written, their size, and the format of each tensor.

    Example:
        ```python
        source = "HuggingFaceTB/SmolLM2-135M-Instruct"
        result = q7x2.convert(source, "smol-Q4_K_M.gguf", "Q4_K_M")
        print(result.size, result.bits_per_weight)

        # Slower, and closer to the source for its size:
        q7x2.convert(source, "smol-92MB.gguf", size="92MB", calibrate="self")
        ```
    """
    if path is None and not dry_run:
        raise ArgumentError("Give the path of the file to write. Only a dry run needs none.")
    patterns = type_patterns(tensor_types)
    options = Options(
        path=_placeholder(save_plan) if path is None else path,
        formats=FormatRequest(quant, size, plan, pure, patterns, output_type, embedding_type),
        imatrix=imatrix,
        save_plan=save_plan,
        calibrate=calibrate,
        chunks=chunks,
        seed=seed,
        allow_requantize=allow_requantize,
        dry_run=dry_run,
        overwrite=overwrite,
        split_max_tensors=split_max_tensors,
        split_max_size=split_max_size,
        progress=progress,
        mmproj=mmproj,
        rebalance=rebalance,
        lora=lora,
        base=base,
        override_kv=override_kv,
        chat_template=chat_template,
    )
    result = run(source, options)
    return replace(result, files=()) if path is None else result


def run(source: StrPath, options: Options) -> Conversion:
    """The stages of a conversion, in order."""
    with keeping_interrupts():
        # Opening the source may download it, so whatever can fail without it comes first.
        _check_output_early(source, options)
        options.check_input_files()
        imatrix, has_size = options.load_imatrix(), options.formats.size is not None
        if options.dry_run and not (has_size and options.save_plan is not None):
            with open_inputs(source, options, imatrix, download=False) as opened:
                _warn_of_guesses(opened)
                return _convert(opened, imatrix, None)
        if has_size or needs_download(source) or needs_download(options.lora):
            check_room(disk_needs(options.path, forecast(source, options, imatrix)))
        with open_inputs(source, options, imatrix, download=True) as opened:
            inputs = [path for path in opened.inputs if not _is_description(path, options)]
            with Calibration(opened, inputs) as calibration:
                return _convert(opened, imatrix, calibration)


def forecast(source: StrPath, options: Options, imatrix: Imatrix | None) -> Conversion:
    """What a run would write and need, from headers alone. It raises what the run would raise."""
    with (
        warnings.catch_warnings(action="ignore"),  # the run itself gives them
        open_inputs(source, options, imatrix, download=False) as opened,
    ):
        plan = make_plan(opened.contents, opened.options, imatrix, None, read=False)
        return _with_needs(report(plan), plan, opened)


def _convert(
    opened: Opened, imatrix: Imatrix | None, calibration: Calibration | None
) -> Conversion:
    """Plan and, unless it is a dry run, write. Only a dry run may be without `calibration`."""
    options, inputs = opened.options, opened.inputs
    if options.save_plan is not None:
        check_plan_target(options.save_plan, options.path, inputs)
    plan = make_plan(opened.contents, options, imatrix, calibration, read=not opened.remote_bytes)
    result = _with_needs(report(plan), plan, opened)
    (warn_of_room if options.dry_run else check_room)(disk_needs(options.path, result))
    if options.save_plan is not None:
        write_plan(options.save_plan, plan.tensors, overwrite=options.overwrite)
    if options.dry_run or calibration is None:
        return result

    tower_files, tower_tensors = _plan_mmproj(opened, plan)
    for shard in plan.shards() + tower_files:  # before calibrating, which takes long
        check_target(shard.path, overwrite=options.overwrite, inputs=inputs)
    is_tower = is_mmproj(opened.checkpoint.container)
    if options.is_calibrated and is_tower:
        plan = _calibrated_on_images(plan, opened.checkpoint)
    elif options.is_calibrated:
        tensors, keys = calibration.improve(plan.tensors, plan.on_grid)
        plan = replace(plan, metadata=plan.metadata | keys, tensors=tensors)
        tower_files, tower_tensors = _plan_mmproj(opened, plan)  # it inherits some of those keys
    write_files(
        plan.shards() + tower_files,
        plan.tensors | tower_tensors,  # a tower's names all have prefixes of their own
        overwrite=options.overwrite,
        inputs=inputs,
        progress=options.progress,
    )
    if options.is_calibrated and not is_tower:
        result = replace(result, **calibration.score(result.files[0]))
    return replace(result, peak_memory=None, disk_space=None, download=None)


def _with_needs(result: Conversion, plan: Plan, opened: Opened) -> Conversion:
    """The result with its tower's file, and with what it takes to make them all."""
    tower_files, _ = _plan_mmproj(opened, plan)
    tower = summarize(tower_files, {}) if tower_files else None
    memory, scratch = estimate(opened, plan)
    return replace(
        result,
        mmproj=tower,
        peak_memory=memory,
        disk_space=result.size + (tower.size if tower else 0) + scratch,
        download=opened.remote_bytes,
    )


def _warn_of_guesses(opened: Opened) -> None:
    if opened.options.formats.size is not None:
        warn(
            "A dry run does not run the model, so these formats are a guess at those for the "
            "size. With --save-plan (save_plan= in Python), it measures them."
        )
    is_packed = any(tensor.is_quantized for tensor in opened.contents.tensors.values())
    if opened.remote_bytes and opened.contents.is_folder and is_packed:
        warn("The weights are not downloaded, so any that may repack exactly are taken to.")


def _is_description(path: StrPath, options: Options) -> bool:
    """Whether an input is a template or a card, which may change while a calibration is stopped."""
    is_text = expand_home(path) in options.sample.paths
    return not is_text and (path == options.chat_template or only_describes(Path(path)))


def _placeholder(save_plan: StrPath | None) -> StrPath:
    """Stands in for the path of a dry run. Measuring for a plan saves its progress beside it."""
    return f"{'model' if save_plan is None else save_plan}.gguf"


def _check_output_early(source: StrPath, options: Options) -> None:
    """Refuse an output that cannot be written, as far as that shows without opening the source."""
    if options.mmproj is not None and not options.dry_run:
        check_target(options.mmproj, overwrite=options.overwrite)
    if options.dry_run or options.is_split:  # the names of shards depend on the model
        return
    is_file = isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".gguf"
    check_target(options.path, overwrite=options.overwrite, inputs=[source] if is_file else [])


def _plan_mmproj(opened: Opened, model: Plan) -> tuple[list[Shard], dict[str, Tensor]]:
    """Any tower's file, which is never split, and its tensors in their new formats."""
    tower, options, recipe = opened.tower, model.options, model.options.formats.recipe
    if tower is None or options.mmproj is None:
        return [], {}
    others = [shard.path for shard in model.shards()] + [options.save_plan or options.path]
    if expand_home(options.mmproj).resolve() in {expand_home(path).resolve() for path in others}:
        raise ArgumentError(f"{options.mmproj} is given for two outputs. Choose another for one.")
    floats = opened.rebalancing.tower_tensors(tower) if opened.rebalancing else tower.tensors
    tensors = encoded_tensors(floats, mmproj_formats(tower, recipe))
    return plan_files(options.mmproj, mmproj_keys(tower, model.metadata, recipe), tensors), tensors


def _calibrated_on_images(plan: Plan, mmproj: Checkpoint) -> Plan:
    """The plan with better rounded tensors, for a source that is a tower."""
    options, sample = plan.options, plan.options.sample
    if not sample.paths or options.chunks is not None:
        raise ArgumentError("A tower is calibrated on image files, without 'self' or chunks.")
    tower = bind_tower(mmproj)
    tower.check_complete()
    tensors, patches = round_tower(tower, plan.tensors, sample.paths, progress=options.progress)
    return replace(
        plan, metadata=plan.metadata | calibration_keys(sample, patches), tensors=tensors
    )
