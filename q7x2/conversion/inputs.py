"""Opening all that a conversion reads: its source, any adapter, and any vision tower."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from q7x2.calibration.imatrix import Imatrix, check_imatrix_mark
from q7x2.calibration.rebalancing import Rebalancing
from q7x2.conversion.adapters import adapter_contents, changes_of, with_adapter
from q7x2.conversion.contents import Contents, in_newer_layout, read_contents
from q7x2.conversion.options import Options
from q7x2.conversion.overrides import check_edits
from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.paths import StrPath
from q7x2.io.sources import is_mmproj, is_peft, open_container, open_headers
from q7x2.lora.reading import open_adapter
from q7x2.models.mapping.bindings import bind
from q7x2.models.vision.bindings import TowerBindings, bind_tower


@dataclass(frozen=True)
class Opened:
    """A conversion's inputs, of which only the headers have been read.

    Attributes:
        checkpoint: The model to calibrate, with any adapter merged in.
        options: With the recipe `COPY` in place of the default, where that suits the source.
        inputs: Every file that is read, and that no output may replace.
        remote_bytes: The size of the weights that are still on the Hub.
        rebalancing: What is to be changed before rounding, if that was asked for.
    """

    checkpoint: Checkpoint
    contents: Contents
    tower: TowerBindings | None
    options: Options
    inputs: list[StrPath]
    remote_bytes: int
    rebalancing: Rebalancing | None


@contextmanager
def open_inputs(
    source: StrPath, options: Options, imatrix: Imatrix | None, *, download: bool
) -> Iterator[Opened]:
    """Raises if the inputs do not fit together. Without `download`, weights stay on the Hub."""
    opener = open_container if download else open_headers
    with ExitStack() as stack:
        container = stack.enter_context(opener(source))
        checkpoint, tower, remote_bytes = Checkpoint(container), None, container.remote_bytes
        if is_peft(container):
            contents = adapter_contents(container, options, download=download)
        elif options.base is not None:
            raise ArgumentError(
                f"base names the model of a PEFT adapter, but {container.origin} is not one. "
                "To merge an adapter, give the model as the source, and the adapter as --lora."
            )
        else:
            tower = None if options.mmproj is None else _bound_tower(checkpoint)
            contents = read_contents(checkpoint, tower.sources if tower else ())
        if options.is_calibrated or imatrix is not None:
            contents = in_newer_layout(contents, checkpoint, imatrix and list(imatrix))
        if options.lora is not None:
            adapter = stack.enter_context(open_adapter(options.lora, opener))
            changes = changes_of(adapter, checkpoint)
            if changes.beside and tower is not None:
                raise UnsupportedError(
                    f"{changes.origin} changes {changes.beside[0]!r:.200}, but q7x2 merges no "
                    "adapter into a tower. Merge it with PEFT, and convert the result."
                )
            contents, checkpoint = with_adapter(contents, checkpoint, adapter, changes)
            remote_bytes += adapter.remote_bytes
        check_edits(contents, checkpoint, options.edits)
        if imatrix is not None:
            check_imatrix_mark(imatrix, mark_of(container.metadata))
        rebalancing = _rebalancing(checkpoint, contents, options) if options.rebalance else None

        inputs = [*contents.inputs, *options.input_files()]
        if is_peft(container) or (container.kind == "gguf" and options.edits_only):
            copy = replace(options.formats, quant="COPY")
            options = replace(options, formats=copy, override_kv=options.edits, chat_template=None)
        yield Opened(checkpoint, contents, tower, options, inputs, remote_bytes, rebalancing)


def _rebalancing(checkpoint: Checkpoint, contents: Contents, options: Options) -> Rebalancing:
    if is_mmproj(checkpoint.container) or is_peft(checkpoint.container):
        raise ArgumentError(
            f"--rebalance changes a whole model, and {checkpoint.origin} is not one. Give the "
            "model as the source, with --lora for an adapter or --mmproj for a tower."
        )
    with warnings.catch_warnings(action="ignore"):  # calibration gives them
        rebalancing = Rebalancing(bind(checkpoint).spec, contents.tensors)
    tensors = contents.tensors | contents.unmerged
    rebalancing.check(tensors, mark_of(contents.metadata), options.allow_requantize)
    return rebalancing


def _bound_tower(checkpoint: Checkpoint) -> TowerBindings:
    if checkpoint.container.folder is None:
        raise ArgumentError(
            f"--mmproj writes the tower of a safetensors model, but {checkpoint.origin} is a GGUF. "
            "To quantize an existing mmproj, convert that file by itself."
        )
    tower = bind_tower(checkpoint)
    tower.check_complete()
    return tower
