"""`convert`: check the options, then plan, calibrate and write."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from jax.sharding import Mesh

from q7x2.calibration.imatrix import Imatrix
from q7x2.conversion.calibrate import Calibration
from q7x2.conversion.estimate import check_room, disk_needs, estimate, kept_bytes
from q7x2.conversion.inputs import Inputs, read_inputs
from q7x2.conversion.metadata import Overrides
from q7x2.conversion.mmproj import plan_mmproj
from q7x2.conversion.options import Options, TensorTypes
from q7x2.conversion.plan import Plan, make_plan
from q7x2.conversion.plan_file import write_plan
from q7x2.conversion.timing import stage_seconds
from q7x2.conversion.write import Conversion, summarize, write_files
from q7x2.io.atomic import check_target
from q7x2.io.interrupts import keeping_interrupts
from q7x2.io.paths import StrPath
from q7x2.io.progress import whole_job
from q7x2.source import open_source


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
    q7x2_only: bool = False,
    text_only: bool = False,
    mesh: Mesh | None = None,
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
            model's widths and experts: 32 to 48 on a CPU, and up to 1,024 on an accelerator.
        seed: The random seed of the model's own samples.
        pure: Give every matrix the recipe's base format. Otherwise a recipe gives some
            matrices more bits.
        tensor_types: Formats by a regex of the tensor's name, such as `{"attn_v": "Q8_0"}`.
            The first match wins.
        output_type: The format of the output head.
        embedding_type: The format of the token embeddings.
        allow_requantize: Let tensors that are quantized already change format.
        dry_run: Return the formats, the size, and the memory, disk and time that a run needs, but
            write no model. Weights are neither downloaded nor run, except to save the plan for a
            `size`.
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
        q7x2_only: Write the file even if llama.cpp would compute something else from it.
        text_only: Calibrate on the given files alone. By default the model writes a third of the
            text, which makes the file better on other kinds of text.
        mesh: Devices of one host to calibrate on, from `jax.make_mesh`. All its axes split chunks
            in the passes, and matrices in the rounding.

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
    return run(Options(**locals()))


def run(options: Options, kept: Path | None = None) -> Conversion:
    """The stages of a conversion, in order. Whatever can fail before a download does.

    `kept` is as for `Calibration`.
    """
    with keeping_interrupts():
        given = options.source
        _check_outputs(options, [given] if isinstance(given, str | os.PathLike) else [])
        options.check_input_files()
        imatrix, source = options.load_imatrix(), open_source(options.source, options.lora)
        is_guess = options.dry_run and not (options.size and options.save_plan)
        inputs = read_inputs(
            source, options, imatrix, download=not (is_guess or source.remote_bytes)
        )
        if is_guess:
            source.note(*_guesses(inputs))
            return _convert(inputs, None)
        stages = {}
        if options.size or options.is_calibrated or source.remote_bytes:
            expected = forecast(inputs)
            check_room(disk_needs(options.output, expected, kept_bytes(inputs, kept)))
            if options.progress and (options.size or options.is_calibrated):
                stages = stage_seconds(inputs, expected, options.mesh)
        if source.remote_bytes:
            inputs = read_inputs(source.fetched, options, imatrix, download=True)
        with whole_job(stages), Calibration(inputs, kept) as calibration:
            return _convert(inputs, calibration, kept)


def forecast(inputs: Inputs) -> Conversion:
    """What a run would write and need, from headers alone. It raises what the run would raise."""
    return _with_needs(make_plan(inputs, None, read=False), inputs)


def _convert(
    inputs: Inputs, calibration: Calibration | None, kept: Path | None = None
) -> Conversion:
    """Plan and, unless it is a dry run, write. Only a dry run may be without `calibration`."""
    source, options = inputs.source, inputs.options
    _check_outputs(options, inputs.files)
    source.note(*inputs.contents.notes)
    plan = make_plan(inputs, calibration, read=not source.remote_bytes)
    source.note(*plan.notes)
    _check_outputs(options, inputs.files, [shard.path for shard in plan.shards()])
    result = _with_needs(plan, inputs)
    check_room(
        disk_needs(options.output, result, kept_bytes(inputs, kept)), only_warn=options.dry_run
    )
    if options.save_plan is not None:
        write_plan(options.save_plan, plan.tensors, overwrite=options.overwrite)
    if options.dry_run or calibration is None:
        result = replace(result, seconds=sum(stage_seconds(inputs, result, options.mesh).values()))
        return replace(result, files=()) if options.path is None else result
    if options.is_calibrated:
        tensors, keys = calibration.round_with_feedback(plan.tensors, plan.on_grid)
        plan = replace(plan, metadata=plan.metadata | keys, tensors=tensors)
    elif plan.importance:
        tensors = calibration.guard_sinks(plan.tensors, plan.importance)
        plan = replace(plan, tensors=tensors)
    tower_files, tower_tensors = plan_mmproj(inputs, plan)  # it inherits some of those keys
    shards, tensors = plan.shards() + tower_files, plan.tensors | tower_tensors
    write_files(shards, tensors, options.overwrite, inputs.files, options.progress, source)
    scores = calibration.score(result.files[0]) if options.is_calibrated else {}
    result = replace(result, change_kept=plan.rounding.share)
    return replace(result, peak_memory=None, disk_space=None, download=None, **scores)


def _with_needs(plan: Plan, inputs: Inputs) -> Conversion:
    """What the plan will write, with its tower's file, and what it takes to make them all."""
    result, (tower_files, _) = summarize(plan.shards(), plan.fallbacks), plan_mmproj(inputs, plan)
    tower = summarize(tower_files, {}) if tower_files else None
    memory, scratch = estimate(inputs, plan)
    disk, download = (
        result.size + (tower.size if tower else 0) + scratch,
        inputs.source.remote_bytes,
    )
    return replace(result, mmproj=tower, peak_memory=memory, disk_space=disk, download=download)


def _guesses(inputs: Inputs) -> Iterator[str]:
    if inputs.options.size is not None:
        yield (
            "A dry run does not run the model, so these formats are a guess at those for the "
            "size. With --save-plan (save_plan= in Python), it measures them."
        )
    is_packed = any(tensor.is_quantized for tensor in inputs.contents.tensors.values())
    if inputs.source.remote_bytes and inputs.contents.is_folder and is_packed:
        yield "The weights are not downloaded, so any that may repack exactly are taken to."


def _check_outputs(
    options: Options, inputs: Sequence[StrPath], shards: Sequence[StrPath] | None = None
) -> None:
    """Refuse outputs that cannot be written. The names of `shards` are known only from a plan."""
    if shards is None:
        shards = [] if options.is_split else [options.output]
    tower = [] if options.mmproj is None else [options.mmproj]
    if options.save_plan is not None:  # `write_plan` sees if it may replace one
        check_target(options.save_plan, overwrite=True, inputs=inputs, others=[*shards, *tower])
    if options.dry_run:
        return
    check = partial(check_target, inputs=inputs, suffix=".gguf")
    if options.is_split:  # only its shards are written, but they take its suffix
        check(options.output, overwrite=True, inputs=())
    for path in shards:
        check(path, overwrite=options.overwrite)
    for path in tower:
        check(path, overwrite=options.overwrite, others=shards)
