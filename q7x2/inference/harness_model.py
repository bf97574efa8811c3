"""Scoring a model with EleutherAI's lm-evaluation-harness, which the extra `harness` installs."""

from importlib.util import find_spec
from typing import Any

from q7x2.errors import UnsupportedError
from q7x2.models.model import Model
from q7x2.models.taps import EditFunctions
from q7x2.tokenizer import Tokenizer


def harness_model(
    model: Model,
    tokenizer: Tokenizer,
    *,
    max_length: int | None = None,
    edit: EditFunctions | None = None,
    progress: bool = False,
) -> Any:
    """Wrap a model for lm-evaluation-harness, which the extra `harness` installs.

    Args:
        model: A model from `load`.
        tokenizer: Its tokenizer.
        max_length: The most tokens that the model sees at once; its context by default. As in the
            harness's own backends, a longer text loses its start.
        edit: As for `score` and `generate`.
        progress: Show progress bars on standard error.

    Returns:
        An `lm_eval.api.model.LM`, for tasks of likelihood, perplexity and generation.

    Example:
        ```python
        wrapped = q7x2.harness_model(model, tokenizer)
        results = lm_eval.simple_evaluate(wrapped, tasks=["lambada_openai"])["results"]
        ```
    """
    if find_spec("lm_eval") is None:
        raise UnsupportedError("This needs lm-evaluation-harness: pip install 'q7x2[harness]'.")
    from q7x2.inference.harness import Adapter

    return Adapter(model, tokenizer, max_length, edit, progress)
