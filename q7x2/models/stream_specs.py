"""The specs of several residual streams, and of the n-gram embeddings that are added to them.

Importing this needs no JAX. Their computation is in `layers/streams.py` and `layers/ngrams.py`.
"""

from dataclasses import dataclass

from q7x2.models.weights.tensor_spec import TensorSpec, TensorSpecs, norm, projection, projections

BRANCHES, HEAD = ("hc_attn", "hc_ffn"), "output_hc"  # how the names of their tensors start
TABLE_ROW_MULTIPLE = 128


@dataclass(frozen=True, kw_only=True)
class GatedStreams:
    """Several residual streams, which each branch reads and writes through gates.

    A branch's input is the mean of the normed streams, with a sigmoid gate on each channel. So it
    has no norm of its own, nor has the head. Each stream gets the branch's output times one gate.

    Attributes:
        count: How many streams there are.
        rank: The width of the bottleneck from which the channels' gates come.

    Example:
        ```python
        q7x2.GatedStreams(count=4, rank=320)
        ```
    """

    count: int
    rank: int

    def describe(self) -> str:
        return f"{self.count} residual streams with gates of rank {self.rank:,}"

    def tensors(self, name: str, width: int) -> TensorSpecs:
        """Those through which a branch, or the `HEAD`, reads and writes the streams."""
        wide = self.count * width
        down, up, tensors = f"{name}_down", f"{name}_up", norm(f"{name}_norm", wide)
        if name == HEAD:  # small beside the head itself, so they stay in float32
            shapes = {down: (self.rank, wide), up: (wide, self.rank)}
            return tensors | {f"{own}.weight": TensorSpec(shape) for own, shape in shapes.items()}
        tensors |= projections({down: self.rank, f"{name}_inject": self.count}, wide, name)
        return tensors | projection(up, wide, self.rank)


@dataclass(frozen=True, kw_only=True)
class MixedStreams:
    """Several residual streams that are mixed at each branch: constrained hyper-connections (mHC).

    For each token, the streams choose a weighted sum as the branch's input, each stream's share of
    its output, and a doubly stochastic matrix that mixes them, which Sinkhorn's iteration gives.

    Attributes:
        count: How many streams there are.
        iterations: How often the matrix's rows and columns are normalized.
        eps: Keeps the weights and the divisors above zero.
        weighted_head: The head reads a weighted sum as a branch does, and not the streams' mean.

    Example:
        ```python
        q7x2.MixedStreams(count=4, weighted_head=True)
        ```
    """

    count: int
    iterations: int = 20
    eps: float = 1e-6
    weighted_head: bool = False

    def describe(self) -> str:
        return f"{self.count} residual streams mixed by Sinkhorn's iteration"

    def tensors(self, name: str, width: int) -> TensorSpecs:
        """Those through which a branch, or the `HEAD`, reads and writes the streams."""
        if name == HEAD and not self.weighted_head:
            return {}
        rows, scales = (self.count, 1) if name == HEAD else (self.count * (2 + self.count), 3)
        shapes = {"fn": (rows, self.count * width), "base": (rows,), "scale": (scales,)}
        return {f"{name}_{part}.weight": TensorSpec(shape) for part, shape in shapes.items()}


Streams = GatedStreams | MixedStreams


@dataclass(frozen=True, kw_only=True)
class Ngrams:
    """Embeddings of the n-grams that end at each token, which a layer first adds to its streams.

    Several heads hash each n-gram to a row of one table. That table stays in its file, and the
    host reads the rows that a step needs. A gate and a dilated convolution follow.

    Attributes:
        multipliers: An n-gram's hash is the XOR of its ids times these, the latest token first.
            There are n-grams of each length from 2 to their number.
        sizes: The rows of each head, which takes the hash modulo that. Bigrams' heads come first.
        offsets: Each head's first row in the table.
        head_dim: The width of a row.
        boundary: The id that ends a text. It stands in for the tokens before itself, and for
            those before the first.
        conv_kernel: How many tokens the convolution sees. They lie a longest n-gram apart.

    Example:
        ```python
        table = {"sizes": (101, 103), "offsets": (0, 101), "head_dim": 64}
        q7x2.Ngrams(multipliers=(3, 5, 7), boundary=2, **table)
        ```
    """

    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    head_dim: int
    boundary: int
    conv_kernel: int = 4

    @property
    def longest(self) -> int:
        """The tokens in the longest n-gram."""
        return len(self.multipliers)

    @property
    def table_shape(self) -> tuple[int, int]:
        """The table's rows, which are padded, and their width."""
        rows = max(map(sum, zip(self.offsets, self.sizes, strict=True)))
        return rows + -rows % TABLE_ROW_MULTIPLE, self.head_dim

    def describe(self) -> str:
        return f"embeddings of up to {self.longest}-grams from {self.table_shape[0]:,} hashed rows"

    def tensors(self, width: int, streams: int) -> TensorSpecs:
        """Those in its layer. The table is outside the layers."""
        wide, embedded = streams * width, len(self.sizes) * self.head_dim
        tensors = projections({"ple_key": wide, "ple_value": width}, embedded, "ngrams")
        for part in ("key", "query", "conv"):
            tensors |= norm(f"ple_norm_{part}", wide)
        return tensors | {"ple_conv1d.weight": TensorSpec((wide, self.conv_kernel))}

    def state_shapes(self, wide: int) -> dict[str, tuple[int, ...]]:
        """What it keeps of each sequence: the latest ids, and the convolution's latest inputs."""
        reach = (self.conv_kernel - 1) * self.longest
        return {"ngram_ids": (self.longest - 1, 1), "ngram_conv": (reach, wide)}
