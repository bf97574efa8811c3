"""Every key of the settings files of transformers, peft and sentence-transformers, placed.

A key is applied, harmless, or refused by name. Tests hold the tables to the libraries' classes.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from q7x2.errors import UnsupportedError
from q7x2.io.settings import Settings


class Keys(NamedTuple):
    """The keys of one kind of file.

    Attributes:
        applied: Those that q7x2 reads and honours.
        harmless: Those that change no result.
        refused: The others, each with the values, besides null, at which it changes nothing.
    """

    applied: Collection[str] = ()
    harmless: Collection[str] = ()
    refused: Mapping[str, tuple[Any, ...]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self.applied or key in self.harmless or key in self.refused

    def check(self, settings: Settings, remedy: str = "") -> None:
        """Raise for a refused key that would change the result."""
        for key, neutral in self.refused.items():
            if (value := settings.values.get(key)) is not None and value not in neutral:
                problem = f"{settings.origin} sets {key} to {value!r:.60}, which q7x2 lacks."
                raise UnsupportedError(f"{problem} {remedy}".strip())


# A model's config.json
MODEL_CONFIG = Keys()


# tokenizer_config.json
TOKENIZER_CONFIG = Keys()


# generation_config.json
GENERATION_CONFIG = Keys()


# PEFT's adapter_config.json
ADAPTER_CONFIG = Keys(
    applied=(
        *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "r"),
        *("peft_version", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
        *("modules_to_save", "target_parameters", "trainable_token_indices", "ensure_weight_tying"),
    ),
    harmless=(
        *("task_type", "auto_mapping", "inference_mode", "runtime_config"),
        # The saved tensors show what these chose.
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
        # Only for layers that no family has, or for a variant that another key switches on.
        *("fan_in_fan_out", "megatron_config", "megatron_core", "qalora_group_size"),
        *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
        # Only for training. The last four are from early PEFT and from ms-swift.
        *("lora_dropout", "merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
    ),
    refused=dict.fromkeys(
        (
            *("lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora"),
            *("use_bdlora", "arrow_config", "kasa_config", "monteclora_config", "velora_config"),
        ),
        (False, [], {}),
    ),
)


# sentence-transformers' files
SENTENCE_CONFIG = Keys()
