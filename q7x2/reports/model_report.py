"""The facts about a model, and how they are laid out for reading."""

from collections import Counter
from dataclasses import dataclass, field

from q7x2.io.display import Displayed, Row, Table, counted, first_few, listed
from q7x2.reports.inventory import Scan, Total
from q7x2.reports.towers import TowerReport


@dataclass(frozen=True, repr=False, kw_only=True)
class ModelReport(Displayed):
    """What `describe` finds in a model. A field is None where the source does not tell.

    It prints as text and shows as tables in a notebook. `to_dict()` gives plain values for JSON.

    Attributes:
        source: The file or folder, or None for a loaded model.
        container: `gguf`, `safetensors`, or `memory` for a loaded model.
        architecture: GGUF's name for the family, such as `llama`.
        width: The size of the hidden state.
        head_count: The largest number in any layer. So are `kv_head_count`, `expert_count` and
            `experts_per_token`.
        attention: A line of words for each kind of attention, with the layers that have it.
        feed_forward: The same for the feed-forward networks.
        encoder: For an encoder, its inputs and norms in words.
        pooling: For an embedder or a reranker, how a text becomes its result, in words.
        rotation: For a file that stores matrices rotated, how many and how, in words.
        biased_projections: How many matrices have a bias.
        embedding: The source's name for that tensor. So are `final_norm` and `head`.
        output_tied: Whether the head is the embedding matrix.
        cache_bytes_per_token: What a token adds to the KV cache, for each type of cache.
        cache_bytes_per_token_past_window: The same, once sliding windows are full.
        state_bytes_per_sequence: The fixed memory of recurrent layers.
        has_index: Whether an index file lists the safetensors files.
        tensor_count: The tensors as stored, with scales counted apart from their weights.
        formats: For each format its `tensors`, `weights`, `bytes` and `bits_per_weight`. Here a
            weight and its scales count as one tensor.
        ready: Whether the tensors form a model that `load` can run.
        missing: Required tensors that the source lacks.
        problems: Tensors that are misshapen or unexpected, and wrong settings.
        unsupported: What q7x2 does not run, such as an audio tower. The text model can be ready all
            the same.
        skipped: Tensors that are no part of the text model or of its vision tower.
        tower: The vision tower, if there is one, with its `projector`, its `layout` in words, and
            its own `ready`, `missing`, `problems` and `unsupported`. For an mmproj, which has no
            text model, those four are also the report's.
        check: If a check was asked for, its result: `non_finite` counts NaNs and infinities by
            tensor, `unread` and `all_zero` name tensors, and `faults` has a sentence for each fault
            in the header. `failures` sums them up, and is empty if the check passes.

    Example:
        ```python
        report = q7x2.describe("model.gguf")
        sizes = {format: total.bytes for format, total in report.formats.items()}
        ```
    """

    source: str | None = None
    container: str
    architecture: str | None = None
    vocab_size: int | None = None
    context_length: int | None = None
    width: int | None = None
    layer_count: int | None = None
    head_count: int | None = None
    kv_head_count: int | None = None
    expert_count: int | None = None
    experts_per_token: int | None = None
    attention: list[str] = field(default_factory=list)
    feed_forward: list[str] = field(default_factory=list)
    encoder: str | None = None
    pooling: str | None = None
    rotation: str | None = None
    biased_projections: int
    embedding: str | None
    final_norm: str | None
    head: str | None
    output_tied: bool | None
    cache_bytes_per_token: dict[str, int] | None = None
    cache_bytes_per_token_past_window: dict[str, int] | None = None
    state_bytes_per_sequence: int | None = None
    file_count: int = 0
    file_bytes: int = 0
    has_tokenizer: bool | None = None
    has_index: bool | None = None
    tensor_count: int
    tensor_bytes: int
    weight_count: int
    bits_per_weight: float
    formats: dict[str, Total]
    ready: bool
    missing: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    check: Scan | None = None
    tower: TowerReport | None = None

    def _title(self) -> str:
        return self.source or "Loaded model"

    def _tables(self) -> list[Table]:
        count = sum(total.tensors for total in self.formats.values())
        whole = Total(count, self.weight_count, self.tensor_bytes, self.bits_per_weight)
        formats: list[Row] = [
            (name, f"{t.tensors:,}", f"{t.weights:,}", f"{t.bytes:,}", f"{t.bits_per_weight:.2f}")
            for name, t in (*self.formats.items(), ("Total", whole))
        ]
        return [
            Table(self._model_rows() + self._cache_rows() + self._file_rows()),
            Table(self.tower.rows() if self.tower else []),
            Table(formats, ("Format", "Tensors", "Weights", "Bytes", "Bits/weight"), align="<>"),
            Table(self._readiness_rows()),
        ]

    def _model_rows(self) -> list[Row]:
        if self._is_tower_alone():
            return [("Architecture", f"{self.architecture} (an mmproj, with no text model)")]
        dimensions = {
            "Layers": self.layer_count,
            "Width": self.width,
            "Vocabulary": self.vocab_size,
            "Context": self.context_length,
        }
        if not self.attention:  # otherwise the lines on attention and feed-forward give these
            dimensions |= {"Heads": self.head_count, "Experts": self.expert_count}
        tie = {True: " (tied to the embedding)", False: " (not tied)", None: ""}[self.output_tied]
        ending: list[Row] = [
            ("Final norm", self.final_norm or "not found"),
            ("Head", self.head + tie if self.head else "not found"),
        ]
        return [
            ("Architecture", self.architecture or "unknown"),
            *((label, f"{size:,}") for label, size in dimensions.items() if size is not None),
            *listed("Attention", self.attention),
            *listed("Feed-forward", self.feed_forward),
            ("Biased projections", f"{self.biased_projections:,}"),
            ("Embedding", self.embedding or "not found"),
            *([("Encoder", self.encoder)] if self.encoder else ending),
            *([("Pooling", self.pooling)] if self.pooling else []),
            *([("Stored rotated", self.rotation)] if self.rotation else []),
        ]

    def _cache_rows(self) -> list[Row]:
        sizes = {"Cache bytes per token": self.cache_bytes_per_token}
        if self.cache_bytes_per_token_past_window != self.cache_bytes_per_token:
            sizes["Past the window"] = self.cache_bytes_per_token_past_window
        rows: list[Row] = [
            (label, ", ".join(f"{size:,} in {storage}" for storage, size in by_storage.items()))
            for label, by_storage in sizes.items()
            if by_storage
        ]
        if self.state_bytes_per_sequence:
            rows.append(("Recurrent state", f"{self.state_bytes_per_sequence:,} bytes a sequence"))
        return rows

    def _file_rows(self) -> list[Row]:
        if self.source is None:
            return []
        files = counted(self.file_count, f"{self.container} file")
        return [
            ("Files", f"{counted(self.tensor_count, 'tensor')} in {files}"),
            ("Size", counted(self.file_bytes, "byte")),
            ("Tokenizer", "present" if self.has_tokenizer else "absent"),
            ("Shard index", "present" if self.has_index else "absent"),
        ]

    def _readiness_rows(self) -> list[Row]:
        stems = Counter(".".join(name.split(".")[:2]) for name in self.skipped)
        skipped = [f"{stem} ({counted(count, 'tensor')})" for stem, count in stems.items()]
        rows = _readiness(self, "")
        if self.tower is not None and not self._is_tower_alone():
            rows += _readiness(self.tower, "tower ")
        return rows + listed("Skipped", skipped) + (self.check.rows() if self.check else [])

    def _is_tower_alone(self) -> bool:
        return self.tower is not None and self.container == "gguf"


def _readiness(report: ModelReport | TowerReport, prefix: str) -> list[Row]:
    return [
        (f"{prefix}ready to run".capitalize(), "yes" if report.ready else "no"),
        *listed(f"{prefix}unsupported".capitalize(), report.unsupported),
        *listed(f"{prefix}missing".capitalize(), first_few(report.missing)),
        *listed(f"{prefix}problems".capitalize(), first_few(report.problems)),
    ]
