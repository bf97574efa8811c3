"""Prompts with images among their tokens."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from q7x2.errors import ArgumentError, SourceError
from q7x2.io.display import counted
from q7x2.io.gguf.rebalanced import check_marks
from q7x2.models.checks import AXES, check_decoder, checked_prompt
from q7x2.models.forward import embeddings_of
from q7x2.models.model import Model
from q7x2.models.vision.images import ImageSource, as_images, layout_of, read_image, token_grid
from q7x2.models.vision.sizing import Layout
from q7x2.models.vision.spec import Markup, TowerSpec
from q7x2.models.vision.tower import Tower, check_tower, embed_image, spec_of
from q7x2.tokenizer import Tokenizer
from q7x2.tokenizer.interface import check_tokenizer, encode_prompt, escaped_chat

Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ImagePrompt:
    """A prompt with images in it, for `generate` and `stream`. Make one with `image_prompt`.

    Its fields are `forward`'s arguments of the same names, without the batch's axis.

    Attributes:
        tokens: Ids `[T]`, with a placeholder for each of an image's tokens.
        embeddings: Float32 `[T, width]`, of the text and the images.
        positions: `[T, 3]`, if the model places an image's tokens by row and column.
        groups: `[T]`, if the model lets an image's tokens see one another.

    Example:
        ```python
        prompt = q7x2.image_prompt(model, tower, tokenizer, "What is this?", ["cat.jpg"])
        logits = q7x2.forward(model, **prompt.arguments())
        ```
    """

    tokens: np.ndarray
    embeddings: np.ndarray
    positions: np.ndarray | None = None
    groups: np.ndarray | None = None

    def arguments(self) -> dict[str, np.ndarray]:
        """The keyword arguments that give this prompt to `forward` or `step`, as a batch of one."""
        return {name: array[None] for name, array in vars(self).items() if array is not None}

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        return f"ImagePrompt({len(self)} tokens)"


def image_prompt(
    model: Model,
    tower: Tower,
    tokenizer: Tokenizer,
    text: str | Messages,
    images: ImageSource | Iterable[ImageSource],
    *,
    max_tokens: int | None = None,
    raw: bool = False,
) -> ImagePrompt:
    """Make a prompt of text and images, and run the tower on each image.

    Args:
        model: The decoder that will read the prompt.
        tower: That model's tower, from `load_tower`.
        tokenizer: That model's tokenizer.
        text: The user's message, which follows the images. Or a whole conversation for the chat
            template, in which a message's `content` is a list of `{"type": "image"}` for each
            image and `{"type": "text", "text": ...}`.
        images: One or several files, Pillow images or uint8 arrays, in the order of the text.
        max_tokens: The most tokens for each image, as for `embed_image`.
        raw: Skip the chat template. The images come first, unless `text` holds the model's marker
            for each, such as `<image>`.

    Returns:
        A prompt for `generate` or `stream`.

    Example:
        ```python
        prompt = q7x2.image_prompt(model, tower, tokenizer, "What is this?", "cat.jpg")
        (reply,) = q7x2.generate(model, [prompt])
        print(tokenizer.decode(reply))
        ```
    """
    check_decoder(model)
    check_tower(tower)
    spec = spec_of(tower)
    placeholder = _check_match(model, spec, tokenizer)
    pictures = [read_image(image) for image in as_images(images)]
    layouts = [layout_of(spec, picture, max_tokens) for picture in pictures]
    # The tower is slow, so the prompt is checked first.
    tokens = np.array(checked_prompt(model, _encoded(spec, tokenizer, text, layouts, raw)))
    grids = [token_grid(spec, layout) for layout in layouts]
    slots = np.flatnonzero(tokens == placeholder)
    ends = np.cumsum([each.view_count * math.prod(token_grid(spec, each)) for each in layouts])
    if ends[-1] != len(slots):
        raise ArgumentError(f"The text holds {spec.markup.placeholder}, which is kept for images.")
    places = np.split(slots, ends[:-1])  # the indices of each image's tokens
    if spec.markup.stand_in is not None:
        tokens[slots] = spec.markup.stand_in

    embeddings = np.array(embeddings_of(model, tokens), np.float32)
    groups = np.zeros(len(tokens), np.int32)
    for number, (picture, indices) in enumerate(zip(pictures, places, strict=True), 1):
        values = np.asarray(embed_image(tower, picture, max_tokens=max_tokens))
        if not np.isfinite(values).all():
            raise SourceError(
                "The tower's output is not finite. Its weights may be damaged, or too large for "
                f"{tower.dtype} activations."
            )
        # The decoder multiplies every embedding by its scale, which is meant only for text.
        embeddings[indices] = values / model.spec.embedding_scale
        groups[indices] = number
    is_group = not model.spec.side_width if spec.markup.is_group is None else spec.markup.is_group
    return ImagePrompt(
        tokens=tokens,
        embeddings=embeddings,
        positions=_positions(len(tokens), places, grids) if spec.markup.has_axes else None,
        groups=groups if is_group else None,
    )


def _check_match(model: Model, spec: TowerSpec, tokenizer: Tokenizer) -> int:
    """Refuse another model's tower, as far as that shows. Returns the placeholder's id."""
    check_tokenizer(tokenizer)
    remedy = "Use the mmproj that `convert --mmproj` wrote together with the model."
    check_marks("The vision tower", spec.rebalancing, model.spec.rebalancing, remedy)
    ids = tokenizer.encode(spec.markup.placeholder, add_special=False)
    if spec.output_width != model.spec.width:
        cause = f"its output is {spec.output_width} wide, and the model is {model.spec.width}"
    elif len(ids) != 1:
        cause = f"the model's vocabulary lacks its token {spec.markup.placeholder}"
    elif spec.markup.has_axes != any(rope.axes for rope in model.spec.ropes):
        cause = f"a {model.spec.architecture} model places images in another way"
    else:
        return ids[0]
    raise ArgumentError(
        f"This {spec.projector} tower belongs to another model: {cause}. "
        "Use the mmproj that was published or converted with this model."
    )


def _encoded(
    spec: TowerSpec, tokenizer: Tokenizer, text: str | Messages, layouts: list[Layout], raw: bool
) -> list[int]:
    """The prompt's ids, with each image's marker expanded to all of its tokens."""
    markup = spec.markup
    first, *pieces = _marked(markup, tokenizer, text, len(layouts), raw).split(markup.marker)
    if len(pieces) != len(layouts):
        raise ArgumentError(
            f"The prompt has {counted(len(pieces), 'place')} for images, each marked "
            f"{markup.marker}, but {counted(len(layouts), 'image')} to put there. The chat "
            'template should write one for each {"type": "image"}.'
        )
    expanded = first
    for layout, piece in zip(layouts, pieces, strict=True):
        view = markup.placeholder * math.prod(token_grid(spec, layout))
        expanded += markup.expand(layout, view) + piece
    return tokenizer.encode(expanded) if raw else encode_prompt(tokenizer, expanded)


def _marked(
    markup: Markup, tokenizer: Tokenizer, text: str | Messages, count: int, raw: bool
) -> str:
    """The prompt as text, with a marker where each of `count` images goes."""
    if raw:
        if not isinstance(text, str):
            raise ArgumentError(f"A raw prompt is a str, not {type(text).__name__}.")
        return text if markup.marker in text else markup.marker * count + text
    if isinstance(text, str):
        text = [{"role": "user", "content": content_parts(text, count)}]
    return escaped_chat(tokenizer, text)


def content_parts(text: str, images: int = 0) -> list[dict[str, str]]:
    """A message's `content`, in the form that the templates of vision models take."""
    return [*({"type": "image"} for _ in range(images)), {"type": "text", "text": text}]


def _positions(length: int, places: list[np.ndarray], grids: list[tuple[int, int]]) -> np.ndarray:
    """Time, row and column `[T, 3]`.

    An image's tokens share one time, and count rows and columns from it. The text that follows
    goes on from the largest of those.
    """
    positions = np.indices((length, AXES), np.int32)[0]
    for indices, (rows, columns) in zip(places, grids, strict=True):
        offsets = np.indices((1, rows, columns)).reshape(AXES, -1).T
        positions[indices] = positions[indices[0]] + offsets
        positions[indices[-1] + 1 :] -= len(indices) - max(rows, columns)
    return positions
