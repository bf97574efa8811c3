"""`Family`: the table that describes one architecture, for loading and for converting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor
from q7x2.models.spec import LayerSpec, ModelSpec

Has = Callable[[str], bool]  # whether the source has a tensor, by its GGUF name
Config = dict[str, Any]
Spec = TypeVar("Spec")  # a `ModelSpec`, or a `TowerSpec`


@dataclass(frozen=True, eq=False)
class Selection:
    """Picks and reorders entries along one axis of a source's tensor.

    Entry `i` in GGUF is entry `index[i]` in the source, which has `total` entries.
    """

    index: np.ndarray
    total: int


class ValueMap(NamedTuple):
    """A change to every value of a tensor, and its inverse."""

    to_gguf: Callable[[np.ndarray], np.ndarray]
    to_source: Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Rule:
    """Says which Hugging Face tensor a GGUF tensor is made from, and how.

    A name may end in `*`, which stands for both `weight` and `bias`. `{i}` stands for the layer's
    number, and `{e}` for an expert's, where each expert is a tensor of its own.

    Attributes:
        gguf: The name in GGUF.
        source: The name in the checkpoint.
        rows: Picks and reorders the outputs: a matrix's rows, or a vector's entries.
        columns: Picks and reorders a matrix's inputs.
        transposed: The source holds `[..., K, N]` in place of `[..., N, K]`.
        unit_axis: The position of an extra axis of length one in the source.
        flat: The source is a vector, which GGUF folds into rows.
        values: A change to the values, for vectors and routers.
        by_head: GGUF has a matrix for each head, and the source one for all. `rows` picks theirs,
            head after head, and `transposed` then applies to each head's matrix.
        kernel: Takes a tower's patch kernel and its spec, and gives one frame of it.
        integers: It holds numbers of experts or the like: int64 in a folder, and int32 in GGUF.
    """

    gguf: str
    source: str
    rows: Callable[[LayerSpec], Selection] | None = None
    columns: Callable[[LayerSpec], Selection] | None = None
    transposed: bool = False
    unit_axis: int | None = None
    values: ValueMap | None = None
    flat: bool = False
    by_head: bool = False
    kernel: Callable[[Tensor, Any], Tensor] | None = None
    integers: bool = False


class Key(NamedTuple):
    """A GGUF key that is a config.json key under another name."""

    gguf: str
    config: str
    kind: type = int
    required: bool = True


@dataclass(frozen=True)
class Family(Generic[Spec]):
    """One GGUF architecture or kind of tower, and the Hugging Face models that convert to it.

    A config.json is first translated to GGUF keys, and the spec is always built from GGUF keys. So
    a folder and the GGUF converted from it give the same model.

    Attributes:
        architecture: The name in GGUF's `general.architecture`.
        model_types: Each `model_type` of config.json, with transformers' defaults for its keys.
        keys: The settings that only change their name between config.json and GGUF.
        derived_keys: Computes the other GGUF keys from config.json, without their prefix. A key
            whose value is None is left out.
        rules: Where each tensor comes from. The first rule whose source exists is used. When
            writing a Hugging Face folder, the first rule for the name is.
        spec: Builds the model's spec from GGUF keys.
        config: For writing a folder: takes the spec and the keys that all families share, and gives
            the whole config.json.
        generated: Computes the tensors that GGUF stores but config.json only implies.
        implied: For writing a folder: the keys of config.json that only the tensors tell.
        promised: Gives patterns of tensors that are optional in a GGUF, but that this config.json
            requires, such as biases.
        per_layer_keys: The keys that `derived_keys` also reads from `per_layer_config`.
        misread: Keys with which llama.cpp computes something else, each with a phrase that says
            what the model does. Such a model converts only with `q7x2_only`.
        noted: The same, where llama.cpp does so with every file of a published model. Those convert
            with a note.
        biases: The biases that llama.cpp reads in this architecture, such as `attn_q`. It refuses
            a file that has any other.
        older_gguf_rules: Rules for tensors that older GGUFs lay out differently. Their sources are
            GGUF names.
        is_encoder: Its models are encoders.
        is_in_llama_cpp: llama.cpp has this architecture.
        aliases: Other spellings of config.json's keys, each with the key that it overrides.
        architecture_for: Names the architecture for a config.json, if llama.cpp stores some of the
            family's models as those of another. If that has a table without `model_types`, it
            takes over.
        prefix: What a folder that q7x2 writes has in place of `model.` in the rules' sources.
        newer_gguf_keys: The keys that such a file must change, if its tensors are laid out anew.
        draft_rules: Rules for the tensors that only draft layers have, if llama.cpp's converter
            keeps those layers in this architecture.
        projector: For a vision tower, its `clip.projector_type`. Its config is `vision_config`.
    """

    architecture: str
    _: KW_ONLY
    model_types: Mapping[str, Mapping[str, Any]]
    keys: tuple[Key, ...] = ()
    derived_keys: Callable[[Any], dict[str, Any]]
    rules: tuple[Rule, ...]
    spec: Callable[[Settings, Has], Spec]
    config: Callable[[ModelSpec, Config], Config] = field(default=lambda spec, shared: shared)
    generated: Callable[[Settings], dict[str, np.ndarray]] = field(default=lambda config: {})
    implied: Callable[[Mapping[str, Tensor]], Config] = field(default=lambda tensors: {})
    promised: Callable[[Settings], Sequence[str]] = field(default=lambda config: ())
    per_layer_keys: tuple[str, ...] = ()
    misread: Mapping[str, str] = field(default_factory=dict)
    noted: Mapping[str, str] = field(default_factory=dict)
    biases: tuple[str, ...] = ("attn_q", "attn_k", "attn_v")
    older_gguf_rules: tuple[Rule, ...] = ()
    newer_gguf_keys: Callable[[ModelSpec], Config] = field(default=lambda spec: {})
    draft_rules: tuple[Rule, ...] = ()
    is_encoder: bool = False
    is_in_llama_cpp: bool = True
    aliases: Mapping[str, str] = field(default_factory=dict)
    architecture_for: Callable[[Settings], str] | None = None
    prefix: str = "model."
    projector: str = ""

    def fitted(self, config: Settings) -> tuple["Family", Settings]:
        """This table under the architecture that suits `config`, and `config` without aliases."""
        spelled = {key: config.values[old] for old, key in self.aliases.items() if old in config}
        config = config.changed(spelled)
        if self.architecture_for is None:
            return self, config
        return replace(self, architecture=self.architecture_for(config)), config

    def settings(self, metadata: Mapping[str, Any], origin: str) -> Settings:
        """GGUF keys, to be looked up without the architecture's name before them."""
        return Settings(metadata, origin, f"{self.architecture}.{'vision.' * bool(self.projector)}")

    def metadata(self, config: Settings) -> dict[str, Any]:
        """The GGUF keys that describe the model of a config.json."""
        values = {
            key.gguf: (config.count if key.kind is int else config.number)(key.config)
            for key in self.keys
            if key.required or key.config in config
        } | self.derived_keys(config)
        present = {key: value for key, value in values.items() if value is not None}
        metadata = {"general.architecture": self.architecture}
        return dict(self.settings(metadata, config.origin).changed(present).values)
