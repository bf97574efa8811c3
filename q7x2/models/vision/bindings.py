"""Binding a folder's or an mmproj's vision tower, from headers alone."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from q7x2.errors import Notes, UnsupportedError
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container
from q7x2.io.gguf.rebalanced import mark_of
from q7x2.io.known_keys import MODEL_CONFIG
from q7x2.io.settings import Settings
from q7x2.io.sources import is_mmproj
from q7x2.io.spellings import Standard
from q7x2.io.text import read_json
from q7x2.models.families import family_of_config
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.mapping.family import Family, Rule
from q7x2.models.mapping.translation import Translator
from q7x2.models.vision import table
from q7x2.models.vision.gemma4 import GEMMA4
from q7x2.models.vision.qwen35 import QWEN35
from q7x2.models.vision.smolvlm import SMOLVLM
from q7x2.models.vision.spec import LIMITS, POSITIONS, TowerSpec, stored_tensors

TOWER_FAMILIES = (SMOLVLM, QWEN35, GEMMA4)
_AUDIO = re.compile(r"(mm\.)?a\.")  # some mmproj files hold an audio tower too
_WRAPPERS = re.compile(r"^((language_)?model\.)*")  # what a folder may put before a tower's names


def has_tower(container: Container) -> bool:
    """Whether the source's settings describe a vision tower, which q7x2 may or may not run."""
    if container.kind == "gguf":
        return is_mmproj(container) and "clip.vision.block_count" in container.metadata
    return container.metadata.get("vision_config") is not None


def bind_tower(checkpoint: Checkpoint) -> Bindings[TowerSpec]:
    """As `bind`. The tensors get the names and shapes that they have in an mmproj."""
    container = checkpoint.container
    if not has_tower(container):
        remedy = ""
        if container.kind == "gguf" and not is_mmproj(container):
            remedy = (
                " A GGUF model keeps its tower, if it has one, in a file of its own, usually named "
                "mmproj-*.gguf. To ask about images, give that to --mmproj or to load_tower."
            )
        raise UnsupportedError(f"{container.origin} has no vision tower.{remedy}")
    bindings, rules = (_from_mmproj if container.kind == "gguf" else _from_folder)(checkpoint)
    translator = Translator(rules, bindings.stored.tensors, {})
    for name, expected in stored_tensors(bindings.spec).items():
        bindings.add_translated(name, expected, translator)
    for name in sorted(translator.unused()):
        bindings.add_unused(bindings.stored.own_names[name])
    return bindings


def _from_mmproj(checkpoint: Checkpoint) -> tuple[Bindings[TowerSpec], tuple[Rule, ...]]:
    origin, metadata = checkpoint.origin, checkpoint.metadata
    keys = Settings(metadata, origin)
    projector = keys.text("clip.vision.projector_type", keys.text("clip.projector_type", ""))
    family = _family(origin, projector, {each.projector: each for each in TOWER_FAMILIES})
    stored = _stored(checkpoint, {name: name for name in checkpoint if not _AUDIO.match(name)})
    shapes, gguf = (
        {n: t.shape for n, t in stored.tensors.items()},
        family.settings(metadata, origin),
    )
    if len(positions := shapes.get(f"{POSITIONS}.weight", ())) == 3:
        gguf = gguf.over({table.TABLE_SIDE: positions[1]})
    spec = family.spec(gguf, lambda pattern: bool(fnmatch.filter(shapes, pattern)))
    first_up = shapes.get("v.blk.0.ffn_up.weight", ())
    source = _swapped if first_up[:1] == (spec.width,) != first_up[1:] else str
    rules = (
        Rule(name, source(name), values=table.FINITE if name.endswith(LIMITS) else None)
        for name in stored_tensors(spec)
    )
    spec = replace(spec, rebalancing=mark_of(metadata))
    return Bindings(origin, family, metadata, spec, stored), tuple(rules)


def _swapped(name: str) -> str:
    """Early mmproj files call the feed-forward's first matrix `ffn_down`, and its last `ffn_up`."""
    return re.sub("ffn_(up|down)", lambda old: "ffn_up" if old[1] == "down" else "ffn_down", name)


def _from_folder(checkpoint: Checkpoint) -> tuple[Bindings[TowerSpec], tuple[Rule, ...]]:
    origin, notes = checkpoint.origin, Notes()
    whole = Settings(checkpoint.metadata, f"{origin}/config.json")
    model_type = whole.text("model_type")
    family = _family(origin, model_type, {k: x for x in TOWER_FAMILIES for k in x.model_types})
    vision = whole.section("vision_config").over(family.model_types[model_type])
    MODEL_CONFIG.check(vision)
    _, text = family_of_config(whole.values, whole.origin)
    processor = _processor(Path(origin), notes)
    config = table.TowerConfig(**vars(vision), whole=whole, text_model=text, processor=processor)
    metadata = {"general.architecture": "clip", "clip.projector_type": family.projector}
    flags = {"clip.has_vision_encoder": True, "clip.use_gelu": True}
    keys = metadata | flags | family.metadata(config)
    spec = family.spec(family.settings(keys, vision.origin), lambda name: False)
    stored = _stored(checkpoint, tower_names(checkpoint, family))
    return Bindings(origin, family, keys, spec, stored, notes=notes), family.rules


def tower_names(names: Iterable[str], family: Family[TowerSpec]) -> dict[str, str]:
    """The names under the tower's outermost modules, such as `model.visual`, by its table's."""
    roots = {rule.source.split(".")[1] for rule in family.rules}
    standard = {_WRAPPERS.sub("model.", name, count=1): name for name in names}
    return {name: own for name, own in standard.items() if name.split(".")[1] in roots}


def _stored(checkpoint: Checkpoint, own_names: dict[str, str]) -> Standard:
    tensors = {name: checkpoint.tensors[own] for name, own in own_names.items()}
    return Standard(checkpoint.metadata, tensors, own_names, [], [])


def _processor(folder: Path, notes: Notes) -> Settings:
    """The image processor's settings. transformers 5 nests them in processor_config.json."""
    newer, older = (folder / f"{name}_config.json" for name in ("processor", "preprocessor"))
    if newer.is_file() and "image_processor" in (nested := Settings(read_json(newer), str(newer))):
        return nested.section("image_processor")
    if older.is_file():
        return Settings(read_json(older), str(older))
    notes.append(
        f"{folder} has no {older.name}, so images are prepared as they are for the "
        "published models of its family."
    )
    return Settings({}, str(folder))


def _family(origin: str, kind: str, known: Mapping[str, Family[TowerSpec]]) -> Family[TowerSpec]:
    if kind not in known:
        raise UnsupportedError(
            f"{origin} has a vision tower of the kind {kind!r:.60}, which q7x2 cannot run. "
            f"It runs {', '.join(known)}."
        )
    return known[kind]
