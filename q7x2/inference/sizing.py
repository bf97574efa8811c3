"""How many slots and pages a generation gets, and the few shapes of step that it compiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import psutil

from q7x2 import xla
from q7x2.errors import ArgumentError
from q7x2.inference.completion import Completion, Settings
from q7x2.inference.decode_loop import BURST
from q7x2.inference.engine import Policy
from q7x2.models.model import Model, is_on_cpu, mesh_of
from q7x2.models.slots import Room, cache_bytes, pages_for, power_of_two
from q7x2.quants.products.dense import FUSED_ROWS, INTEGER_ROWS


class Platform(NamedTuple):
    most_slots: int  # more would gain little
    share: float  # of the memory that the weights leave, for the cache; its old pool needs some too
    rows: tuple[int, ...]  # of decode steps
    chunks: tuple[tuple[int, int], ...]  # the rows and tokens of prefill steps
    overhead: int  # decoding the weights once costs about as much as this many more tokens would
    fused_rows: int = 0  # up to here, products have no such overhead, but take twice as long a row

    def cost(self, tokens: int) -> float:
        return 2 * tokens + 3 if tokens <= self.fused_rows else tokens + self.overhead


CPU = Platform(64, 0.3, (1, 4), ((1, 64), (1, 512), (8, 32), (16, 32), (16, 8)), 46)
ACCELERATOR = Platform(
    256, 0.55, (1, 8, 32, 128), ((1, 64), (1, 512), (8, 32), (32, 32), (4, 512)), 256
)
PREFIX_SLOTS = 3
MOST_CHUNK_TOKENS = 2048  # in all rows, which bounds scratch memory
LEAST_PAGES = 4


class Sizes(NamedTuple):
    policy: Policy
    room: Room  # of the cache at first
    most_pages: float = math.inf


def sizes_for_one(model: Model, reach: int, tokens: int, *, is_streamed: bool) -> Sizes:
    """For a single sequence, which starts with room for `tokens` and may grow to `reach`."""
    policy = _ordered(model, 1)
    policy = policy._replace(burst=1) if is_streamed and is_on_cpu(model) else policy
    pages = _rounded_pages(tokens)
    return Sizes(policy, Room(1, _reach(model, reach), pages, pages))


def sizes_for(
    model: Model, settings: Settings, first: Sequence[Completion], *, has_more: bool = False
) -> Sizes:
    """For these completions and, if there are more, for any number like them."""
    longest = model.spec.context_length if has_more else max(each.span for each in first)
    reach, row_pages = _reach(model, longest), _rounded_pages(longest)
    if settings.edit or settings.logits_processor:
        if settings.slots is not None and settings.slots < len(first):
            raise ArgumentError(
                "With a logits_processor or an edit, each prompt keeps its own row, so slots "
                "cannot be fewer than the prompts. Call generate with fewer prompts."
            )
        pages = power_of_two(sum(pages_for(each.span) for each in first))
        return Sizes(_ordered(model, len(first)), Room(len(first), reach, row_pages, pages))

    platform, on_cpu = _platform(model), is_on_cpu(model)
    if settings.reads_tokens:  # the history is as wide as the block table, so it starts narrow
        row_pages = _rounded_pages(max(each.likely_span for each in first))
    mean_pages = sum(pages_for(each.likely_span) for each in first) / len(first)

    def size(slots: int, pages: int) -> int:
        return cache_bytes(model, Room(slots, reach, row_pages, pages), settings.cache_dtype)

    least, memory = size(2, 1), platform.share * _spare_bytes(model)
    slot_bytes, page_bytes = size(3, 1) - least, size(2, 2) - least
    fitting = int(memory / (slot_bytes + mean_pages * page_bytes))
    slots = settings.slots or max(min(fitting, platform.most_slots), 1)
    slots = slots if has_more else min(slots, len(first))
    for_pages = memory - (slots + PREFIX_SLOTS) * slot_bytes
    most_pages = max(for_pages // page_bytes, LEAST_PAGES) if page_bytes else math.inf
    pages = int(min(max(power_of_two(math.ceil(slots * mean_pages)), LEAST_PAGES), most_pages))
    policy = Policy(
        slots,
        [*(rows for rows in platform.rows if rows < slots), slots],
        [(rows, tokens) for rows, tokens in platform.chunks if rows < 2 * slots],
        platform.cost,
        # A CPU pays for each row of each step, so it takes none for a sequence that may have ended.
        burst=1 if on_cpu else BURST,
        works_ahead=not on_cpu,
        prefixes=PREFIX_SLOTS,
    )
    return Sizes(policy, Room(slots + PREFIX_SLOTS, reach, row_pages, pages), most_pages)


def _platform(model: Model) -> Platform:
    if not is_on_cpu(model):
        return ACCELERATOR
    fused_rows = INTEGER_ROWS if model.precision == "fast" and xla.CAN_STORE else FUSED_ROWS
    return CPU._replace(rows=(*CPU.rows, fused_rows), fused_rows=fused_rows)


def _ordered(model: Model, rows: int) -> Policy:
    platform, most = _platform(model), max(MOST_CHUNK_TOKENS // rows, 1)
    chunks = [(rows, min(tokens, most)) for alone, tokens in platform.chunks if alone == 1]
    return Policy(rows, [rows], chunks, platform.cost, BURST, works_ahead=True, is_ordered=True)


def _rounded_pages(tokens: int) -> int:
    return max(power_of_two(pages_for(tokens)), LEAST_PAGES)


def _reach(model: Model, tokens: int) -> int:
    return min(max(power_of_two(tokens), 512), model.spec.context_length)


def _spare_bytes(model: Model) -> float:
    """One device's memory, less its weights. What else is in use is left out, as it varies."""
    mesh = mesh_of(model)
    device = mesh.local_devices[0] if mesh else jax.local_devices()[0]
    if is_on_cpu(model) or not (total := (device.memory_stats() or {}).get("bytes_limit")):
        return max(psutil.virtual_memory().total - model.nbytes, 0)
    return max(total - model.nbytes / (mesh.size if mesh else 1), 0)
