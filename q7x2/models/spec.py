"""What a model computes, as hashable values that family tables fill in. This needs no JAX."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from q7x2.errors import ArgumentError
from q7x2.models.attention_specs import Attention as Attention
from q7x2.models.attention_specs import CompressedAttention as CompressedAttention
from q7x2.models.attention_specs import LatentAttention as LatentAttention
from q7x2.models.attention_specs import Sharpening as Sharpening
from q7x2.models.mixer_specs import Compressor as Compressor
from q7x2.models.mixer_specs import DeltaRule as DeltaRule
from q7x2.models.mixer_specs import Indexer as Indexer
from q7x2.models.mixer_specs import KimiDeltaRule as KimiDeltaRule
from q7x2.models.mixer_specs import Mamba2 as Mamba2
from q7x2.models.mixer_specs import MixerSpec as MixerSpec
from q7x2.models.mixer_specs import NoMixer as NoMixer
from q7x2.models.mixer_specs import RecurrentSpec, States
from q7x2.models.mixer_specs import ShortConvolution as ShortConvolution
from q7x2.models.rope_specs import Rope as Rope
from q7x2.models.rope_specs import Yarn as Yarn
from q7x2.models.stream_specs import GatedStreams as GatedStreams
from q7x2.models.stream_specs import MixedStreams as MixedStreams
from q7x2.models.stream_specs import Ngrams as Ngrams

Activation = Literal["silu", "gelu", "exact_gelu", "quick_gelu", "clamped_silu", "squared_relu"]
Norm = Literal["rms", "layer"]


@dataclass(frozen=True)
class Dense:
    """A feed-forward: `ffn_down(activation(ffn_gate(x)) * ffn_up(x))`.

    Attributes:
        width: The width of the hidden layer.
        activation: `silu`, `exact_gelu`, `gelu` (its tanh approximation), `quick_gelu` (its sigmoid
            approximation), `squared_relu` or GPT-OSS's `clamped_silu`.
        fused: There is no `ffn_gate`; `ffn_up` holds the gate's rows and then its own.
        gated: If false, it is `ffn_down(activation(ffn_up(x)))`.
        limit: The gate is clamped from above to this, and the up projection on both sides.

    Example:
        ```python
        q7x2.Dense(width=2048, activation="gelu")
        ```
    """

    width: int
    activation: Activation = "silu"
    fused: bool = False
    gated: bool = True
    limit: float | None = None


@dataclass(frozen=True)
class Routed:
    """A mixture of experts: feed-forwards, of which a router picks a few for each token.

    Attributes:
        experts: How many experts there are.
        chosen: How many of them each token uses.
        width: The width of each expert's hidden layer.
        activation: As for `Dense`.
        fused: One `ffn_gate_up_exps` tensor holds the gate's rows and then the up projection's.
        renormalize: The weights of the chosen experts sum to one; otherwise those of all do.
        shared: A further expert that every token uses.
        shared_gate: A sigmoid gate multiplies the shared expert's output.
        sigmoid: An expert's weight is the sigmoid of its score, not a softmax over the scores.
            Without `renormalize`, such weights have no fixed sum.
        score_bias: The tensor `exp_probs_b.bias` is added to the weights for choosing experts, but
            not for mixing them.
        groups: The experts form this many equal groups, which are ranked by their two best.
        chosen_groups: A token's experts come from this many of the groups.
        scale: Multiplies the chosen experts' weights.
        gated: As for `Dense`.
        latent_width: If not 0, the experts work at this width, between the projections
            `ffn_latent_down` and `ffn_latent_up`. The router and the shared expert do not.
        limit: As for `Dense`.
        softplus: An expert's weight is the square root of its score's softplus, as in DeepSeek V4.
        hashed_ids: If not 0, a table gives the experts for each of this many token ids. The router
            then only weights them.

    Example:
        ```python
        q7x2.Routed(experts=32, chosen=4, width=512, shared=q7x2.Dense(512))
        ```
    """

    experts: int
    chosen: int
    width: int
    activation: Activation = "silu"
    fused: bool = False
    renormalize: bool = True
    shared: Dense | None = None
    shared_gate: bool = False
    sigmoid: bool = False
    score_bias: bool = False
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0
    gated: bool = True
    latent_width: int = 0
    limit: float | None = None
    softplus: bool = False
    hashed_ids: int = 0

    @property
    def input_projections(self) -> tuple[str, ...]:
        """The names of the stacks of matrices that multiply the experts' input."""
        if not self.gated:
            return ("ffn_up_exps",)
        return ("ffn_gate_up_exps",) if self.fused else ("ffn_gate_exps", "ffn_up_exps")


@dataclass(frozen=True)
class LayerSpec:
    """One layer: a mixer and then a feed-forward, each a residual branch with a norm.

    It may have only one of the two: the mixer is then `NoMixer`, or `dense` and `routed` are None.

    Attributes:
        width: The width of the residual stream.
        mixer: How tokens see one another, such as `Attention` or `DeltaRule`.
        dense: The feed-forward, if it is dense.
        routed: The feed-forward, if it has experts. If the layer has both, they run side by side,
            each between norms of its own.
        norm_eps: The epsilon of the layer's norms.
        ffn_norm: The GGUF name of the norm before the feed-forward.
        post_norms: Each branch also ends with a norm.
        residual_scale: Multiplies each branch before it is added to the stream.
        side_width: The width of its per-layer embedding, as in Gemma 4, or 0.
        output_scale: A learned number multiplies the layer's output.
        norm: `rms`, or `layer` for a LayerNorm, which subtracts the mean and may add a bias.
        norms_after: As in BERT, the stream is normed after each branch has been added to it.
            Otherwise each branch starts with a norm, and the stream is left as it is.
        mixer_norm: If false, no norm comes before the mixer, as in ModernBERT's first layer.
        post_norm_eps: The epsilon of the `post_norms`, if it is not `norm_eps`.
        is_draft: It is a multi-token prediction layer, which starts by joining each token's
            embedding with the main model's final state at the token before.
        streams: How the branches read and write the residual streams, if there are several. These
            lie side by side, so the layer's input and output are `stream_width` wide.
        ngrams: Hashed n-gram embeddings that are added first. The mixer must be recurrent.

    Example:
        ```python
        attention = q7x2.Attention(heads=8, kv_heads=2, head_dim=64, rope=q7x2.Rope(64))
        spec = q7x2.LayerSpec(width=512, mixer=attention, dense=q7x2.Dense(2048))
        ```
    """

    width: int
    mixer: MixerSpec
    dense: Dense | None = None
    routed: Routed | None = None
    norm_eps: float = 1e-5
    ffn_norm: str = "ffn_norm"
    post_norms: bool = False
    residual_scale: float = 1.0
    side_width: int = 0
    output_scale: bool = False
    norm: Norm = "rms"
    norms_after: bool = False
    mixer_norm: bool = True
    post_norm_eps: float | None = None
    is_draft: bool = False
    streams: GatedStreams | MixedStreams | None = None
    ngrams: Ngrams | None = None

    def __post_init__(self) -> None:
        if self.ngrams and not isinstance(self.mixer, RecurrentSpec):
            raise ArgumentError("A layer with ngrams needs a recurrent mixer, such as DeltaRule.")
        if self.streams and (self.norms_after or self.side_width):
            raise ArgumentError("A layer with several streams has no norms_after or side_width.")

    @property
    def stream_count(self) -> int:
        """How many residual streams there are."""
        return self.streams.count if self.streams else 1

    @property
    def stream_width(self) -> int:
        """The width of all the residual streams together."""
        return self.stream_count * self.width

    @property
    def cached(self) -> MixerSpec:
        """The spec of all that the layer keeps in a cache."""
        if self.ngrams is None:
            return self.mixer
        shapes = self.mixer.state_shapes() | self.ngrams.state_shapes(self.stream_width)
        return States(tuple(shapes.items()))

    @property
    def norms_before_branches(self) -> bool:
        """Whether a branch starts with a norm of its own. Gated streams come normed."""
        return not (self.norms_after or isinstance(self.streams, GatedStreams))

    @property
    def needs_model(self) -> bool:
        """Whether it takes more than its input: token ids, or something of another layer's."""
        indexer, is_hashed = self.mixer.indexer, self.routed and self.routed.hashed_ids
        borrows = self.mixer.borrows is not None or (indexer and indexer.borrows)
        return bool(borrows or self.side_width or self.ngrams or is_hashed)

    @property
    def has_feed_forward(self) -> bool:
        """Whether it has a dense feed-forward or experts."""
        return self.dense is not None or self.routed is not None

    @property
    def norms_before_mixer(self) -> bool:
        """Whether `attn_norm` comes before a mixer."""
        return (
            self.mixer_norm and self.norms_before_branches and not isinstance(self.mixer, NoMixer)
        )


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """What an encoder, such as BERT, adds to its tokens' embeddings before it norms them.

    Attributes:
        learned_positions: A table has a vector for each position.
        token_types: The rows of a table that tells the texts of a pair apart, or 0.
        input_norm: If false, no LayerNorm follows, as in EmbeddingGemma.

    Example:
        ```python
        is_encoder = model.spec.encoder is not None
        ```
    """

    learned_positions: bool
    token_types: int
    input_norm: bool = True


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """How a model turns a text into one vector, or into scores. `ModelSpec.pooling` is one.

    Attributes:
        mode: Take the `mean` of the tokens' final states, or that of the `first` or `last` token.
        dense: The width and the activation of each projection that follows, as `(768, "tanh")`.
        normalize: Scale the vector to length one.
        dimensions: Then keep only this many of its values.
        labels: If not 0, a classifier turns the vector into this many scores.
        has_pooler: A projection and a tanh come before the classifier.
        pooler_norm: As in ModernBERT, a GELU and a LayerNorm take the place of that tanh.
        yes_no: The two labels are yes and no, and the one score is their difference.
        max_length: Texts are cut to this many tokens; to the model's context if None.
        prompt: Goes before every text, or with `chat` is the system message.
        chat: Texts go into the chat template, with `flat` or `structured` content, if not empty.
        generation_prompt: That template also opens the assistant's reply.
        template: Without `chat`, a decoder reads a pair in this text's `{query}` and `{document}`.
        separators: With neither, these ids go between the texts of a pair.
        padding_id: A decoder's score is that of the last token that is not this one.
        lowercase: Texts are put in lower case first.
        unsupported: A step of the published model that q7x2 lacks, in words. Such a model gives
            its tokens' states, but no vectors.

    Example:
        ```python
        q7x2.load("sentence-transformers/all-MiniLM-L6-v2").spec.pooling.mode  # "mean"
        ```
    """

    mode: Literal["mean", "first", "last"]
    dense: tuple[tuple[int, str], ...] = ()
    normalize: bool = False
    dimensions: int | None = None
    labels: int = 0
    has_pooler: bool = False
    pooler_norm: bool = False
    yes_no: bool = False
    max_length: int | None = None
    prompt: str = ""
    chat: str = ""
    generation_prompt: bool = False
    template: str = ""
    separators: tuple[int, ...] = ()
    padding_id: int | None = None
    lowercase: bool = False
    unsupported: str = ""


def describe_pooling(spec: Pooling) -> str:
    """One line of words for a model's report."""
    steps = ["mean of the tokens" if spec.mode == "mean" else f"{spec.mode} token"]
    if spec.has_pooler:
        steps.append(f"pooler with {'GELU and LayerNorm' if spec.pooler_norm else 'tanh'}")
    steps += [f"dense {activation} of width {width:,}" for width, activation in spec.dense]
    if spec.yes_no:
        steps.append("the log-odds of yes")
    elif spec.labels:
        steps.append("one score" if spec.labels == 1 else f"{spec.labels:,} scores")
    if spec.normalize:
        steps.append("scaled to length one")
    if spec.dimensions:
        steps.append(f"cut to {spec.dimensions:,} values")
    return ", then ".join(steps)


@dataclass(frozen=True)
class ModelSpec:
    """A whole model: an embedding, layers, a norm and a head. `Model.spec` is one.

    Attributes:
        architecture: GGUF's name for the family, such as `llama`.
        vocab_size: The number of token ids.
        context_length: The most tokens that a sequence may have.
        layers: Each layer's spec, in order.
        tied: The embedding's matrix also serves as the head.
        embedding_scale: Multiplies the embeddings.
        logit_divisor: Divides the logits.
        logit_softcap: Logits then become `logit_softcap * tanh(logits / logit_softcap)`.
        suppressed_tokens: The ids that generation never chooses. They keep their logits.
        encoder: Set for an encoder. It has no head, and gives its tokens' states.
        pooling: How texts become vectors or scores, if the model was made for that.
        final_norm: The GGUF name of the norm after the last layer, unless that ends with one.
        rebalancing: If the model was converted with `rebalance`, a hash of the changes.
        embedding_norm: The embeddings get an RMS norm without a weight, before any scale.

    Example:
        ```python
        spec = q7x2.load("model.gguf").spec
        print(len(spec.layers), spec.width, spec.layers[0].mixer)
        ```
    """

    architecture: str
    vocab_size: int
    context_length: int
    layers: tuple[LayerSpec, ...]
    tied: bool = False
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_softcap: float | None = None
    suppressed_tokens: tuple[int, ...] = ()
    encoder: Encoder | None = None
    pooling: Pooling | None = None
    final_norm: str = "output_norm"
    rebalancing: str = ""
    embedding_norm: bool = False

    @property
    def width(self) -> int:
        """The width of the residual stream."""
        return self.layers[0].width

    @property
    def norm_eps(self) -> float:
        """The epsilon of the norms outside the layers, which is that of the first layer."""
        return self.layers[0].norm_eps

    @property
    def has_final_norm(self) -> bool:
        """Whether a norm follows the last layer. BERT's layers each end with their own."""
        return self.layers[-1].norms_before_branches

    @property
    def ngrams(self) -> Ngrams | None:
        """The n-gram embeddings of the one layer that may have them."""
        return next((layer.ngrams for layer in self.layers if layer.ngrams), None)

    @property
    def side_width(self) -> int:
        """The width of each per-layer embedding, or 0."""
        return self.layers[0].side_width

    @property
    def attentions(self) -> list[Attention]:
        """The mixers of the attention layers, in order. Other layers are left out."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def ropes(self) -> set[Rope]:
        """The distinct rotary positions that the layers use."""
        return set(ropes(self.layers))


def ropes(layers: Iterable[LayerSpec]) -> list[Rope]:
    """The distinct rotary positions that some layers use."""
    parts = (part for layer in layers for part in (layer.mixer, layer.mixer.indexer) if part)
    return list(dict.fromkeys(part.rope for part in parts if part.rope))
