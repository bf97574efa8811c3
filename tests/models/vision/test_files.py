"""Writing an mmproj, reading other people's, and reporting on towers."""

import json
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest

import q7x2
from q7x2.cli import main
from q7x2.io.container import TensorInfo
from q7x2.io.gguf.writer import plan_shards, save_gguf
from q7x2.models.vision.bindings import bind_tower
from q7x2.source import open_source
from tests.support.conversion import formats_of, keys_of
from tests.support.families import rewritten

UP = "model.vision_model.encoder.layers.1.mlp.fc1.weight"


@pytest.fixture
def folder(vision_folder):
    return vision_folder("smolvlm")


@pytest.fixture
def paths(tmp_path):
    return tmp_path / "model.gguf", tmp_path / "mmproj.gguf"


def edited_mmproj(folder, path, keys=(), rename=lambda name: name, added=()):
    """The folder's tower as an mmproj, with changes. A tensor that is renamed None is dropped."""
    tower = bind_tower(q7x2.open_checkpoint(folder))
    arrays = {rename(name): tensor.floats() for name, tensor in tower.tensors.items()} | dict(added)
    arrays.pop(None, None)
    infos = [TensorInfo(name, "F32", array.shape) for name, array in arrays.items()]
    save_gguf(plan_shards(path, tower.metadata | dict(keys), infos), arrays.values())
    return path


def test_a_quantized_model_gets_a_q8_0_tower_and_no_warning(folder, paths, capsys):
    command = ["convert", str(folder), "-o", str(paths[0]), "--quant", "Q4_0", "--json"]
    command += ["--mmproj", str(paths[1])]
    assert main([*command, "--dry-run"]) == 0
    assert not paths[1].exists()
    planned = json.loads(capsys.readouterr().out)["mmproj"]
    assert main(command) == 0
    assert "Left out" not in capsys.readouterr().err
    formats = formats_of(paths[1])
    assert (planned["size"], planned["formats"]) == (paths[1].stat().st_size, formats)
    names = ["blk.0.ffn_up", "blk.0.ffn_down", "blk.0.ln1", "patch_embd", "position_embd"]
    assert [formats[f"v.{name}.weight"] for name in names] == ["Q8_0", "F16", "F32", "F32", "F32"]
    assert keys_of(paths[1])["general.type"][1] == "mmproj"
    assert repr(q7x2.load_tower(paths[1])) == "Tower(idefics3, 2 layers of 64, F16/Q8_0)"


def test_without_the_flag_the_warning_names_it(folder, paths):
    with pytest.warns(UserWarning, match="Left out.*vision_model.*--mmproj OUT"):
        assert q7x2.convert(folder, paths[0], "F32").to_dict()["mmproj"] is None


def test_both_files_appear_or_neither(folder, tiny_llama, paths, tmp_path):
    broken = rewritten(folder, tmp_path / "broken", tensors=lambda t: t | {UP: t[UP] * np.nan})
    for source, mmproj, message in [
        (broken, paths[1], "v.blk.1.ffn_up.weight.*NaN"),
        (tiny_llama, paths[1], "has no vision tower"),
        (folder, paths[0], "two outputs"),
        (folder, tmp_path / "absent/mmproj.gguf", "create the folder"),
        (folder, broken / "config.json", "already exists"),
        (folder, True, "mmproj is a path"),
    ]:
        with pytest.raises(q7x2.Error, match=message):
            q7x2.convert(source, paths[0], "F32", mmproj=mmproj)
        assert list(tmp_path.iterdir()) == [broken]
    with pytest.raises(q7x2.Error, match="is an input"):
        q7x2.convert(broken, paths[0], "F32", mmproj=broken / "config.json", overwrite=True)


def test_a_job_writes_its_mmproj_and_keeps_a_strangers(folder, tmp_path, capsys):
    jobs, mmproj = tmp_path / "jobs.toml", tmp_path / "mmproj-smolvlm-F16.gguf"

    def run(settings="mmproj = true\nquants = 'F16'"):
        jobs.write_text(f"[[models]]\nsource = '{folder}'\n{settings}")
        main(["batch", str(jobs)])
        return "".join(capsys.readouterr())

    mmproj.write_text("someone's file")
    assert "is not what a batch wrote" in run()
    mmproj.unlink()
    assert "done" in run()
    assert "skipped" in run()
    (entry,) = json.loads((tmp_path / "jobs.manifest.json").read_text())["jobs"]
    assert [file["path"] for file in entry["files"]] == ["smolvlm-F16.gguf", mmproj.name]
    mmproj.unlink()
    assert "done" in run()
    assert q7x2.describe(mmproj).ready
    assert "Two outputs would be a.gguf" in run("mmproj = 'a.gguf'\nquants = ['F16', 'BF16']")


def test_an_early_mmproj_with_swapped_names_and_an_audio_tower_loads(folder, paths):
    def swapped(name):
        return name.replace("_up", "_was_up").replace("_down", "_up").replace("_was_up", "_down")

    audio = {"a.blk.0.ln1.weight": np.ones(4, np.float32)}
    path = edited_mmproj(folder, paths[1], rename=swapped, added=audio)
    found, expected = (bind_tower(q7x2.open_checkpoint(source)) for source in (path, folder))
    found.complete()
    for name, tensor in expected.tensors.items():
        np.testing.assert_array_equal(found.tensors[name].floats(), tensor.floats())
    report = q7x2.describe(path)
    assert (report.ready, report.skipped) == (True, list(audio))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"clip.projector_type": "pixtral"}, "'pixtral', which q7x2 cannot run"),
        ({"clip.vision.attention.head_count": 5}, "does not divide into 5 heads"),
        ({"clip.vision.projector.scale_factor": 3}, "merges 3 patches"),
        ({"clip.vision.image_std": [1.0, 0.0, 1.0]}, "image_std"),
        ({"clip.vision.block_count": 1}, "has no place"),
        ({"clip.vision.projection_dim": 32}, r"mm\.model\.fc\.weight.*shape"),
    ],
)
def test_a_wrong_setting_is_named(folder, paths, keys, message):
    path = edited_mmproj(folder, paths[1], keys)
    with pytest.raises(q7x2.Error, match=message):
        q7x2.load_tower(path)
    report = q7x2.describe(path)
    assert not report.ready
    assert re.search(message, " ".join(report.problems + report.unsupported))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("smolvlm", "tiles of that size.*LayerNorm.*bidirectional.*2 x 2 patches joined"),
        ("qwen35", "8 to 64 tokens.*over 2 axes.*2 projections to width 64"),
        ("gemma4", "at most 70 tokens.*clamped.*gated GELU.*3 x 3 patches averaged"),
    ],
)
def test_the_report_gives_a_towers_layout(name, words, vision_folder, paths):
    report = q7x2.describe(vision_folder(name))
    assert (report.ready, report.tower.ready, report.skipped) == (True, True, [])
    assert re.search(f"(?s){words}.*Tower ready to run +yes", str(report))
    mmproj = q7x2.describe(edited_mmproj(vision_folder(name), paths[1]))
    assert mmproj.ready
    assert json.loads(json.dumps(mmproj.to_dict()))["tower"] == report.to_dict()["tower"]


def test_the_report_names_a_missing_tensor_without_jax(folder, paths, tmp_path):
    lacking = rewritten(folder, tmp_path / "f", tensors=lambda t: {k: t[k] for k in t if k != UP})
    report = q7x2.describe(lacking)
    assert (report.ready, report.tower.ready, report.tower.missing) == (True, False, [UP])
    with pytest.raises(q7x2.SourceError, match=r"fc1\.weight' is missing"):
        q7x2.load_tower(lacking)

    name = "v.post_ln.bias"
    path = edited_mmproj(folder, paths[1], rename=lambda old: None if old == name else old)
    program = "import sys, q7x2; print(q7x2.describe(sys.argv[1])); assert 'jax' not in sys.modules"
    printed = subprocess.check_output([sys.executable, "-c", program, path], text=True)
    assert re.search(f"Ready to run +no\nMissing +{name}", printed)


def test_a_folder_without_a_processor_says_what_it_assumes(folder, tmp_path):
    copy = rewritten(folder, tmp_path / "copy")
    nested = {"image_processor": json.loads((copy / "preprocessor_config.json").read_text())}
    (copy / "preprocessor_config.json").unlink()
    with pytest.warns(UserWarning, match="has no preprocessor_config.json"):
        assert "longer edge of 64" in q7x2.describe(copy).tower.layout["Image"]
    (copy / "processor_config.json").write_text(json.dumps(nested))
    with warnings.catch_warnings(action="error"):
        assert "longer edge of 48" in q7x2.describe(copy).tower.layout["Image"]


def test_a_tower_that_llama_cpp_would_misread_converts_only_for_q7x2(vision_folder, tmp_path):
    def with_base(config):
        config["vision_config"]["rope_parameters"] = {"rope_theta": 500.0}
        return config

    folder = rewritten(vision_folder("qwen35"), tmp_path / "folder", with_base)
    path, mmproj = tmp_path / "model.gguf", tmp_path / "mmproj.gguf"
    with pytest.raises(q7x2.UnsupportedError, match=r"rope_theta.*--q7x2-only"):
        q7x2.convert(folder, path, "F32", mmproj=mmproj)
    q7x2.convert(folder, path, "F32", mmproj=mmproj, q7x2_only=True)
    assert open_source(mmproj).tower.spec.layer.mixer.rope.base == 500
