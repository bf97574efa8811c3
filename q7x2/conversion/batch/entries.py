"""What a card knows of each of a release's files, and which of them it recommends."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from q7x2.conversion.batch.imatrix_use import used_imatrix
from q7x2.conversion.batch.jobs import Job
from q7x2.conversion.batch.ledger import Record
from q7x2.conversion.calibrate import CALIBRATION_KEYS
from q7x2.conversion.llama_cpp import deviations, head_faults
from q7x2.errors import Error
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.resume import Identity
from q7x2.models.spec import ModelSpec
from q7x2.reports.facts import cache_bytes
from q7x2.source import open_source

ROUNDINGS = ("plain", "imatrix", "calibrated")  # from the most error to the least
CONTEXT = 4096  # tokens, unless the model has fewer
# What is enough for a recommended file. The bits lie between Q4_K_S and Q4_K_M in a large model.
ENOUGH_KL, ENOUGH_BITS = 0.05, 4.75


class Entry(NamedTuple):
    """A finished job, with its record and what its file's header says.

    Attributes:
        keys: The file's, without the vocabulary's long arrays.
        rounding: One of `ROUNDINGS`.
        spec: None if q7x2 cannot run the file.
    """

    job: Job
    record: Record
    keys: Mapping[str, Any]
    rounding: str
    spec: ModelSpec | None
    suits_llama_cpp: bool

    @classmethod
    def of(cls, job: Job, record: Record) -> "Entry":
        source = open_source(job.path.with_name(record["files"][0]["name"]), quiet=True)
        with source.container as container:
            keys = {
                key: value
                for key, value in container.metadata.items()
                if isinstance(value, str) or not key.startswith("tokenizer.")
            }
            try:
                spec, family = source.spec, source.bindings.family
            except Error:
                spec, is_misread = None, False
            else:  # a source that is a GGUF for q7x2 alone converts without the option
                faults = head_faults(family.architecture, source.spec.tied)
                faults += deviations(source.bindings, family.misread)
                is_misread = bool(faults) or not family.is_in_llama_cpp
        rounding = "imatrix" if used_imatrix(job, record) else "plain"
        if any(key.startswith(CALIBRATION_KEYS) for key in keys):
            rounding = "calibrated"
        is_suited = not (is_misread or job.options.get("q7x2_only"))
        return cls(job, record, keys, rounding, spec, is_suited)

    @property
    def label(self) -> str:
        return self.job.name.removeprefix(f"{self.job.release.name}-")

    @property
    def size(self) -> int:
        """In bytes, without any mmproj."""
        return self.record["size"]

    @property
    def shards(self) -> list[Identity]:
        return self.record["files"][:-1] if self.job.mmproj else self.record["files"]

    @property
    def scores(self) -> Mapping[str, Any] | None:
        return self.record["evaluation"] if self.job.release.texts else None

    def mmproj(self, entries: Sequence["Entry"]) -> Identity | None:
        """The job's own, or else another's that fits it."""
        owners = (each for each in (self, *entries) if each.job.mmproj)
        fitting = (each for each in owners if mark_of(each.keys) == mark_of(self.keys))
        return next((each.record["files"][-1] for each in fitting), None)

    def memory(self, entries: Sequence["Entry"]) -> int | None:
        """The bytes of the weights, any mmproj, and one sequence's 16-bit cache and state."""
        if self.spec is None:
            return None
        tower, cache = self.mmproj(entries), cache_bytes(self.spec, context(entries), "bfloat16")
        return self.size + (tower["size"] if tower else 0) + cache


def context(entries: Sequence[Entry]) -> int:
    """The tokens that the card's memory and commands are for."""
    return min([CONTEXT, *(entry.spec.context_length for entry in entries if entry.spec)])


def baseline(entries: Sequence[Entry]) -> list[Entry]:
    """The files of llama.cpp's own recipes, smallest first, if they are enough for a line."""
    plain = sorted((entry for entry in entries if entry.job.is_plain), key=lambda x: x.size)
    return plain if len(plain) > 1 else []


def recommended(entries: Sequence[Entry]) -> tuple[Entry, str]:
    """The file to take, and the rule that chose it, as a sentence.

    With scores, no other file is both smaller and closer to the model.
    """
    if scored := [(x.size, x.scores["kl_divergence"], x) for x in entries if x.scores]:
        limit = f"a KL divergence of at most {ENOUGH_KL}"
        if enough := [each for each in scored if each[1] <= ENOUGH_KL]:
            return min(enough, key=lambda x: x[:2])[2], f"It is the smallest file with {limit}."
        closest = min(scored, key=lambda x: (x[1], x[0]))[2]
        return closest, f"No file has {limit}, and this one has the lowest."

    def bits(entry: Entry) -> float:
        return round(entry.record["bits_per_weight"], 2)  # as the table shows them

    # Of files with equal bits, `min` and `max` take the first.
    ranked = sorted(entries, key=lambda entry: -ROUNDINGS.index(entry.rounding))
    limit = f"at least {ENOUGH_BITS} bits per weight"
    if large := [entry for entry in ranked if bits(entry) >= ENOUGH_BITS]:
        rule = f"The files are not scored, and this is the smallest with {limit}."
        return min(large, key=bits), rule
    return max(ranked, key=bits), f"No file is scored or has {limit}, and this one has the most."
