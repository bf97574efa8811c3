"""Files that open like a model but must not be used as one. Each gets a message that names it."""

import re

from q7x2.errors import UnsupportedError
from q7x2.io.stored import Container

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_ROTATION_KEYS = "prism.hadamard."
_ONE_EXPERT = re.compile(r"blk\.\d+\.ffn_(gate|up|down)\.\d+\.weight")
_LORA_FACTOR = re.compile(r"\.lora_(embedding_)?[AB](\.|$)")


def is_mmproj(container: Container) -> bool:
    """Whether this is the file in which llama.cpp keeps a model's vision or audio tower."""
    return container.kind == "gguf" and container.metadata.get("general.architecture") == "clip"


def is_peft(container: Container) -> bool:
    """Whether these are the weights that PEFT saves for an adapter, without a model beside them."""
    if container.folder is None or not all(f.name.startswith("adapter") for f in container.files):
        return False
    has_factors = any(map(_LORA_FACTOR.search, container.tensors))
    return has_factors or (container.folder / PEFT_CONFIG).exists()


def check_is_model(container: Container) -> None:
    """Refuse an adapter, and a model that is stored in a way that q7x2 would misread."""
    check_unrotated(container)
    origin, names = container.origin, container.tensors
    if container.kind == "gguf":
        if container.metadata.get("general.type") == "adapter":
            raise UnsupportedError(
                f"{origin} is a LoRA adapter, not a model. Give its base model as the source, "
                "and this file with --lora."
            )
        if is_mmproj(container):
            raise UnsupportedError(
                f"{origin} is an mmproj, which holds only a model's towers. Give the model as the "
                "source, and this file to --mmproj or to load_tower."
            )
        if any(map(_ONE_EXPERT.fullmatch, names)):
            raise UnsupportedError(
                f"{origin} has a tensor for each expert, as Mixtral's files from before April 2024 "
                "do. Use a newer GGUF of this model, or convert its safetensors."
            )
    elif is_peft(container):
        raise UnsupportedError(
            f"{origin} holds a PEFT adapter, not a model. Give its base model as the source, "
            "and this folder with --lora."
        )


def check_unrotated(container: Container) -> None:
    """Refuse weights that give nonsense unless their inputs are rotated to match."""
    if any(key.startswith(_ROTATION_KEYS) for key in container.metadata):
        raise UnsupportedError(
            f"{container.origin} has weights that are stored rotated, as its {_ROTATION_KEYS}* "
            "keys say. q7x2 does not apply that rotation. Use a file of the model without them."
        )
