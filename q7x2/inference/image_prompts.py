"""Placing images in a prompt: their tokens, embeddings and positions among the text's."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from q7x2.errors import ArgumentError, SourceError
from q7x2.inference.prompts import ImagePrompt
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

Messages = Sequence[Mapping[str, Any]]


class _Placed(NamedTuple):
    """An image in a prompt: the indices of its tokens, and the rows and columns of a view."""

    indices: np.ndarray
    grid: tuple[int, int]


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
    placed = _placed(spec, layouts, np.flatnonzero(tokens == placeholder))
    if spec.markup.stand_in is not None:
        tokens[tokens == placeholder] = spec.markup.stand_in

    embeddings = np.array(embeddings_of(model, tokens), np.float32)
    for picture, (indices, _) in zip(pictures, placed, strict=True):
        values = np.asarray(embed_image(tower, picture, max_tokens=max_tokens))
        if not np.isfinite(values).all():
            raise SourceError(
                "The tower's output is not finite. Its weights may be damaged, or too large for "
                f"{tower.dtype} activations."
            )
        # The decoder multiplies every embedding by its scale, which is meant only for text.
        embeddings[indices] = values / model.spec.embedding_scale
    is_group = not model.spec.side_width if spec.markup.is_group is None else spec.markup.is_group
    return ImagePrompt(
        tokens=tokens,
        embeddings=embeddings,
        positions=_positions(len(tokens), placed) if spec.markup.has_axes else None,
        groups=_groups(len(tokens), placed) if is_group else None,
    )


def _check_match(model: Model, spec: TowerSpec, tokenizer: Tokenizer) -> int:
    """Refuse another model's tower, as far as that shows. Returns the placeholder's id."""
    if not isinstance(tokenizer, Tokenizer):
        raise ArgumentError(f"Expected a tokenizer, not {type(tokenizer).__name__}.")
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
            'template should write one for each {"type": "image"}, and the text none of its own.'
        )
    expanded = first
    for layout, piece in zip(layouts, pieces, strict=True):
        view = markup.placeholder * math.prod(token_grid(spec, layout))
        expanded += markup.expand(layout, view) + piece
    if raw:
        return tokenizer.encode(expanded)
    ids = tokenizer.encode(expanded, add_special=False)
    lacks_bos = tokenizer.add_bos and ids[0] != tokenizer.bos_id
    return [tokenizer.bos_id, *ids] if lacks_bos and tokenizer.bos_id is not None else ids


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
    return tokenizer.render_chat(text)


def content_parts(text: str, images: int = 0) -> list[dict[str, str]]:
    """A message's `content`, in the form that the templates of vision models take."""
    return [*({"type": "image"} for _ in range(images)), {"type": "text", "text": text}]


def _placed(spec: TowerSpec, layouts: list[Layout], indices: np.ndarray) -> list[_Placed]:
    """Share out the `indices` of the prompt's placeholders among its images."""
    grids = [token_grid(spec, layout) for layout in layouts]
    ends = np.cumsum([each.view_count * math.prod(token_grid(spec, each)) for each in layouts])
    if ends[-1] != len(indices):
        raise ArgumentError(f"The text holds {spec.markup.placeholder}, which is kept for images.")
    return list(map(_Placed, np.split(indices, ends[:-1]), grids))


def _positions(length: int, placed: list[_Placed]) -> np.ndarray:
    """Time, row and column `[T, 3]`.

    An image's tokens share one time, and count rows and columns from it. The text that follows
    goes on from the largest of those.
    """
    positions = np.indices((length, AXES), np.int32)[0]
    for indices, (rows, columns) in placed:
        offsets = np.indices((1, rows, columns)).reshape(AXES, -1).T
        positions[indices] = positions[indices[0]] + offsets
        positions[indices[-1] + 1 :] -= len(indices) - max(rows, columns)
    return positions


def _groups(length: int, placed: list[_Placed]) -> np.ndarray:
    groups = np.zeros(length, np.int32)
    for number, (indices, _) in enumerate(placed, 1):
        groups[indices] = number
    return groups
