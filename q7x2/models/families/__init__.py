"""One table for each family of models, and finding the one that a source belongs to."""

from collections.abc import Mapping
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.known_keys import MODEL_CONFIG
from q7x2.io.settings import Settings
from q7x2.models.families.bert import BERT
from q7x2.models.families.deepseek import DEEPSEEK2
from q7x2.models.families.deepseek4 import DEEPSEEK4
from q7x2.models.families.deepseek_sparse import DEEPSEEK32, GLM_DSA
from q7x2.models.families.gemma2 import GEMMA2
from q7x2.models.families.gemma3 import GEMMA3, GEMMA_EMBEDDING
from q7x2.models.families.gemma4 import GEMMA4
from q7x2.models.families.glm import GLM4_MOE
from q7x2.models.families.glm_next import GLM5_NEXT
from q7x2.models.families.gpt_oss import GPT_OSS
from q7x2.models.families.granite import GRANITE, GRANITE_MOE
from q7x2.models.families.granite_hybrid import GRANITE_HYBRID
from q7x2.models.families.gte import GTE
from q7x2.models.families.lfm2 import LFM2
from q7x2.models.families.llama import LLAMA
from q7x2.models.families.mistral3 import MISTRAL3
from q7x2.models.families.modernbert import MODERN_BERT
from q7x2.models.families.muse import MUSE_GLIMMER
from q7x2.models.families.nemotron import NEMOTRON_H, NEMOTRON_H_MOE
from q7x2.models.families.nomic import NOMIC_BERT
from q7x2.models.families.phi import PHI3
from q7x2.models.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from q7x2.models.families.qwen_hybrid import QWEN3_NEXT, QWEN35, QWEN35_MOE
from q7x2.models.families.qwen_next import QWEN4_EXP
from q7x2.models.families.smollm3 import SMOLLM3
from q7x2.models.mapping.family import Family

FAMILIES = (
    BERT,
    GTE,
    MODERN_BERT,
    NOMIC_BERT,
    GEMMA_EMBEDDING,
    LLAMA,
    SMOLLM3,
    MISTRAL3,
    DEEPSEEK2,
    DEEPSEEK32,
    DEEPSEEK4,
    GLM4_MOE,
    GLM_DSA,
    GLM5_NEXT,
    GRANITE,
    GRANITE_MOE,
    GRANITE_HYBRID,
    NEMOTRON_H,
    NEMOTRON_H_MOE,
    LFM2,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    QWEN3_NEXT,
    QWEN35,
    QWEN35_MOE,
    QWEN4_EXP,
    GEMMA2,
    GEMMA3,
    GEMMA4,
    MUSE_GLIMMER,
    PHI3,
    GPT_OSS,
)
_VARIANTS = {family.architecture: family for family in FAMILIES if not family.model_types}
_TIED = "tie_word_embeddings"


def family_of_gguf(metadata: Mapping[str, Any], origin: str) -> Family:
    architecture = Settings(metadata, origin).text("general.architecture")
    for family in FAMILIES:
        if family.architecture == architecture:
            return family
    raise _unsupported(origin, architecture, [family.architecture for family in FAMILIES])


def family_of_config(values: Mapping[str, Any], origin: str) -> tuple[Family, Settings]:
    """The family, and its text model's settings with transformers' defaults filled in."""
    config = Settings(values, origin)
    if "text_config" in config:  # a multimodal model
        outer, shared = config, ("model_type", _TIED)
        config = outer.section("text_config").over({k: values[k] for k in shared if k in outer})
        if _TIED in outer and outer.flag(_TIED) != config.flag(_TIED, None):
            # They disagree, so go by whether there is a head.
            config = config.changed({_TIED: None})
    model_type = config.text("model_type")
    for family in FAMILIES:
        if model_type in family.model_types:
            defaults = family.model_types[model_type]
            if "rope_parameters" not in config:  # for this key, a null also means the default
                config = config.changed({"rope_parameters": defaults.get("rope_parameters")})
            if "num_experts" in config and "num_local_experts" in defaults:  # an alias
                config = config.over({"num_local_experts": config.count("num_experts")})
            MODEL_CONFIG.check(config)
            _check_runnable(config, family)
            fitted, config = family.fitted(config.over(defaults))
            return _VARIANTS.get(fitted.architecture, fitted), config
    raise _unsupported(origin, model_type, [name for f in FAMILIES for name in f.model_types])


def _check_runnable(config: Settings, family: Family) -> None:
    """Refuse the settings that transformers takes for any model, and that no table reads."""
    layers = config.section("per_layer_config")
    varied = {key for layer in layers.values for key in layers.section(layer).values}
    if unread := varied - set(family.per_layer_keys):
        raise UnsupportedError(
            f"{config.origin} sets {min(unread)!r:.60} in per_layer_config, but q7x2 needs it to "
            f"be the same in all layers of a {family.architecture} model."
        )


def _unsupported(origin: str, name: str, known: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"{origin} has the architecture {name!r:.60}, which q7x2 cannot run. "
        f"It runs {', '.join(known)}."
    )
