"""What a card advises, and which files it says were made with an imatrix."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

import q7x2
from q7x2.conversion.batch import ledger
from q7x2.inference.evaluation import Evaluation
from q7x2.io.display import in_units
from tests.support.calibration import PROSE
from tests.support.conversion import keys_of, random_imatrix
from tests.support.vision import write_vision_model

STORED = Path(__file__).parents[2] / "fixtures/release-2"
JOBS = "output_dir = 'gguf'\ncard = true\n[[models]]\nsource = 'model'\nname = 'm'\n"
EVALUATE = "q7x2.conversion.batch.release.evaluate_all"


def read_card(tmp_path):
    """The card, the cells of each file's row by the end of its name, and the commands' words."""
    card = ModelCard.load(tmp_path / "gguf/README.md")
    lines = (line.strip("| ").split(" | ") for line in card.text.splitlines() if line[:2] == "| ")
    header, _, *rows = lines
    files = {
        row[0].partition(".gguf")[0].rpartition("-")[2]: dict(zip(header, row, strict=True))
        for row in rows
    }
    fences = [token.content for token in MarkdownIt().parse(card.text) if token.type == "fence"]
    return card, files, list(map(shlex.split, fences))


def recommended(tmp_path):
    (label,) = (x for x, row in read_card(tmp_path)[1].items() if "recommended" in row["File"])
    return label


def test_only_a_file_that_used_an_imatrix_says_so(run, folder, tmp_path):
    (floats,) = q7x2.convert(folder, tmp_path / "floats.gguf", "F16").files
    random_imatrix(floats).save(tmp_path / "given.gguf")
    head = "{ quant = 'Q8_0', output_type = 'Q4_0', label = 'head' }"  # it has no entry
    jobs = f"{JOBS}imatrix = 'given.gguf'\nquants = ['Q4_0', 'Q8_0', {head}]"
    assert run(jobs) == "done done done"
    manifest = json.loads((tmp_path / "jobs.manifest.json").read_text())["jobs"]
    assert [job["used_imatrix"] for job in manifest] == [True, False, False]
    for label, row in read_card(tmp_path)[1].items():
        has_keys = "quantize.imatrix.file" in keys_of(tmp_path / f"gguf/m-{label}.gguf")
        assert (row["Rounding"], has_keys) == (
            ("imatrix", True) if label == "Q4_0" else ("plain", False)
        )


def test_an_older_q8_0_is_plain_although_it_has_the_keys(run, tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE, encoding="utf-8")
    # As in earlier releases, the file has the keys, and its record does not tell.
    keys = "override_kv = { quantize.imatrix.file = 'm.imatrix.gguf' }"
    assert run(jobs := f"{JOBS}text = 'prose.txt'\nquants = 'Q8_0'\n{keys}") == "done"
    ledger.amend_record(tmp_path / "gguf/m-Q8_0.gguf", used_imatrix=None)
    assert run(jobs) == "skipped"
    assert read_card(tmp_path)[1]["Q8_0"]["Rounding"] == "plain"
    assert json.loads((tmp_path / "jobs.manifest.json").read_text())["jobs"][0]["imatrix"] is None


def test_the_recommendation_and_the_baseline(run, tmp_path, monkeypatch):
    pure = "{ quant = 'Q4_0', pure = true, label = 'pure' }"
    jobs = f"{JOBS}quants = ['F16', 'Q8_0', 'Q4_0', {pure}]\n"
    run(jobs)
    card, files, _ = read_card(tmp_path)
    bits = {label: float(row["Bits per weight"]) for label, row in files.items()}
    assert bits["pure"] < 4.75 < bits["Q4_0"]
    assert (recommended(tmp_path), "at least 4.75 bits" in card.text) == ("Q4_0", True)

    figures = []
    stored = json.loads((STORED / "jobs.manifest.json").read_text())["jobs"][0]["evaluation"]
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    for scores, expected in [
        ((0.0, 0.01, 0.2, 0.3), "Q8_0"),
        ((0.0, 0.01, 0.04, 0.05), "pure"),
        ((0.07, 0.07, 0.2, 0.3), "Q8_0"),
    ]:
        results = [Evaluation(**stored | {"kl_divergence": each}) for each in scores]
        monkeypatch.setattr(EVALUATE, lambda *_, results=results, **__: results)
        (tmp_path / "prose.txt").write_text(f"{scores}{PROSE}", encoding="utf-8")
        run(scored := f"{jobs}eval = 'prose.txt'\nctx = 16")
        assert (recommended(tmp_path), "no baseline" in run.notes) == (expected, False)
    (line,) = (x for x in figures[-1].axes[0].lines if x.get_linestyle() == "-")
    assert list(line.get_ydata()) == [0.2, 0.07]
    run(scored.replace("'Q8_0', ", ""))
    assert "no baseline" in run.notes
    assert {x.get_linestyle() for x in figures[-1].axes[0].lines} == {"None"}


def test_memory_is_the_weights_and_the_cache(run, folder, tmp_path):
    longer = "override_kv = { llama.context_length = 100000 }"
    run(f"{JOBS}quants = 'F16'\nsplit_max_tensors = 11\n{longer}")
    shards = sorted(tmp_path.glob("gguf/*.gguf"))
    cache = 4096 * q7x2.describe(folder).cache_bytes_per_token["bfloat16"]
    _, files, (llama_cpp, _) = read_card(tmp_path)
    (row,) = files.values()
    assert row["Memory"] == in_units(sum(shard.stat().st_size for shard in shards) + cache)
    assert (len(shards), llama_cpp[1:5]) == (2, ["-m", f"./{shards[0].name}", "-c", "4096"])


@pytest.mark.parametrize(
    ("source", "more", "tag", "programs"),
    [
        ("model", "", "text-generation", "llama-completion generate"),
        ("model.gguf", "", "text-generation", "llama-cli chat"),
        ("model.gguf", "q7x2_only = true", "text-generation", "chat"),
        ("embedder.gguf", "q7x2_only = true", "feature-extraction", "embed"),
        ("reranker.gguf", "", "text-ranking", "llama-server rerank"),
        ("vision", "mmproj = true", "image-text-to-text", "llama-mtmd-cli generate"),
    ],
)
def test_commands_suit_the_kind_of_model(source, more, tag, programs, run, tmp_path):
    if source == "vision":
        write_vision_model(tmp_path / source, "smolvlm")
    elif source == "model":  # a base model has no chat template
        config = json.loads((path := tmp_path / "model/tokenizer_config.json").read_text())
        del config["chat_template"]
        path.write_text(json.dumps(config))
    else:
        shutil.copy(STORED / source, tmp_path)
    name = "-a'b ``` $(c) {d}"
    jobs = JOBS.replace("'model'", f"'{source}'").replace("'m'", json.dumps(name))
    assert run(f"{jobs}quants = 'COPY'\n{more}")
    card, _, commands = read_card(tmp_path)
    assert " ".join(words[words[0] == "q7x2"] for words in commands) == programs
    assert (card.data.pipeline_tag, "q7x2 alone" in card.text) == (tag, len(commands) == 1)
    for words in commands:
        named = {tmp_path / "gguf" / word for word in words if word.startswith("./")}
        assert named == set(tmp_path.glob("gguf/*.gguf"))
