"""Writing a model's pooling as sentence-transformers' files."""

from collections.abc import Collection, Mapping
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.io.model_files import MODULES
from q7x2.io.names import DENSE, FIRST_DENSE
from q7x2.io.tensor import Tensor
from q7x2.models.mapping.pooling import (
    ACTIVATIONS,
    BODY_CONFIG,
    MODE_FLAG,
    MODEL_CONFIG,
    MODES,
)
from q7x2.models.spec import Pooling

_POOLING_FOLDER = "1_Pooling"


def weight_files(
    pooling: Pooling | None, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
    """The tensors of the model's body, and those of each Dense module by its file's path."""
    body, found = dict(tensors), {}
    for number, _ in enumerate(pooling.dense if pooling else (), FIRST_DENSE):
        names = {f"linear.{kind}": f"{DENSE}{number}.{kind}" for kind in ("weight", "bias")}
        own = {new: body.pop(old) for new, old in names.items() if old in body}
        found[f"{number}_Dense/model.safetensors"] = own
    return body, found


def files(pooling: Pooling | None, width: int, names: Collection[str]) -> dict[str, Any]:
    """The content of each of sentence-transformers' JSON files, by its path in a folder.

    `names` are those of the model's tensors.
    """
    if pooling is None:
        return {}
    if pooling.unsupported:
        raise UnsupportedError(
            f"This model's results need {pooling.unsupported}, which the folder would lack. "
            "Write a plain safetensors file instead."
        )
    body: dict[str, Any] = {}
    if pooling.max_length or pooling.lowercase:
        body = {"max_seq_length": pooling.max_length, "do_lower_case": pooling.lowercase}
    if pooling.chat:
        output = "logits" if pooling.labels else "last_hidden_state"
        text = {"method": "forward", "method_output_name": output}
        body["modality_config"] = {"text": text, "message": text | {"format": pooling.chat}}
        body["module_output_name"] = "scores" if pooling.labels else "token_embeddings"
        options = {"add_generation_prompt": pooling.generation_prompt}
        body["processing_kwargs"] = {"chat_template": options}
    model: dict[str, Any] = {"truncate_dim": pooling.dimensions} if pooling.dimensions else {}
    if pooling.prompt:
        model |= {"prompts": {"default": pooling.prompt}, "default_prompt_name": "default"}
    found: dict[str, Any] = {
        name: x for name, x in ((BODY_CONFIG, body), (MODEL_CONFIG, model)) if x
    }
    if pooling.labels:
        return found
    kinds = ["Transformer", "Pooling", *["Dense"] * len(pooling.dense)]
    found[MODULES] = [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{kind}" if i else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for i, kind in enumerate(kinds + ["Normalize"] * pooling.normalize)
    ]
    inputs = width
    for number, (outputs, activation) in enumerate(pooling.dense, FIRST_DENSE):
        found[f"{number}_Dense/config.json"] = {
            "in_features": inputs,
            "out_features": outputs,
            "bias": f"{DENSE}{number}.bias" in names,
            "activation_function": f"torch.nn.{ACTIVATIONS[activation]}",
        }
        inputs = outputs
    flags = {MODE_FLAG + flag: mode == pooling.mode for mode, (*_, flag) in MODES.items()}
    return found | {f"{_POOLING_FOLDER}/config.json": {"word_embedding_dimension": width} | flags}
