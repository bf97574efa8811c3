"""Running a draft (multi-token prediction) layer, after the model that it belongs to.

From the model's final state at one token and the embedding of the next, it guesses the token after
that. So it is a decoder of one layer, on texts that lack their first token, and whatever takes a
`StreamedModel` takes it:

    runner = Runner(model, batches).run()
    Runner(StreamedDraft.of(model), draft_batches(runner)).run()
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from q7x2.errors import UnsupportedError
from q7x2.inference.batches import Batch
from q7x2.inference.runner import Runner
from q7x2.inference.streaming import Embedded, LayerwiseModel, StreamedModel
from q7x2.io.names import EMBEDDING, HEAD, in_layer, layer_of, split_layer
from q7x2.models.expected import expected_tensors
from q7x2.models.mapping.drafts import OWN_EMBEDDING, OWN_HEAD, OWN_NORM
from q7x2.models.weights.assembly import check_format
from q7x2.source import Source


@dataclass(frozen=True, eq=False)
class StreamedDraft(StreamedModel):
    """A draft layer as a model of its own, with tensors named `blk.0.*`, `output.*` and so on.

    Attributes:
        own_names: The file's name for each tensor that it does not share with the main model.
    """

    own_names: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, model: LayerwiseModel) -> Self | None:
        """None if the model has no draft layer. A resident one never has."""
        if not isinstance(model, StreamedModel) or model.draft is None:
            return None
        spec = replace(model.spec, layers=(model.draft,), tied=False)
        stored = {name: _stored_name(model, name) for name in expected_tensors(spec)}
        stored = {name: own for name, own in stored.items() if own in model.tensors}
        tensors = {name: model.tensors[own] for name, own in stored.items()}
        own_names = {name: own for name, own in stored.items() if layer_of(own) is not None}
        return cls(
            spec, model.dtype, tensors, model.precision, model.scratch, model.mesh, None, own_names
        )

    @property
    def measured(self) -> list[str]:
        """The file's names for its own matrices that have inputs, as an embedding has not."""
        own = self.own_names
        return [own[name] for name in self.matrices if name in own and name != EMBEDDING]

    def embed(self, batches: Sequence[Batch]) -> Iterator[Embedded]:
        for batch, (x, _) in zip(batches, super().embed(batches), strict=True):
            yield x, batch.states[:, :, None]


def _stored_name(model: StreamedModel, name: str) -> str:
    """The name that one of a draft's tensors has among those of its `model`."""
    prefix, (layer, short_name) = in_layer(len(model.spec.layers)), split_layer(name)
    if layer is not None:
        return prefix + short_name
    module, _, suffix = name.rpartition(".")
    modules = {"token_embd": OWN_EMBEDDING, "output": OWN_HEAD, model.spec.final_norm: OWN_NORM}
    if module in modules and f"{prefix}{modules[module]}.weight" in model.tensors:
        return f"{prefix}{modules[module]}.{suffix}"
    return EMBEDDING if name == HEAD and model.spec.tied else name


def with_draft(model: StreamedModel, source: Source) -> StreamedModel:
    """The model of `source` with its draft layer, unless that cannot run. The source notes why."""
    source.note(*(drafts := source.drafts).notes)
    whole = replace(model, tensors={**model.tensors, **drafts.tensors}, draft=drafts.layer)
    if (draft := StreamedDraft.of(whole)) is None:
        return model
    try:
        for name in draft.own_names.keys() & draft.matrices:
            check_format(tensor := draft.tensors[name])
            if name in (EMBEDDING, HEAD) and tensor.shape[0] != model.spec.vocab_size:
                raise UnsupportedError(f"The adapter does not resize {tensor.sources[0]!r}.")
    except UnsupportedError as error:
        source.note(f"The draft layers cannot be used. {error}")
        return model
    return whole


def draft_batches(runner: Runner) -> list[Batch]:
    """What a draft runs on, once the main model's `runner` has passed its last layer.

    The final norm is applied to the runner's states in place, so it has no further use.
    """
    (head,), batches = runner.head_inputs(), []
    for number, (batch, rows) in enumerate(zip(runner.batches, head.batches, strict=True)):
        states, (normed,) = runner.states.view(number), rows.inputs.values()
        states[...] = np.asarray(normed).reshape(states.shape)
        ids, lengths = np.roll(batch.ids, -1, axis=1), np.maximum(batch.lengths - 1, 0)
        batches.append(Batch(ids, lengths, states=states))
    return batches
