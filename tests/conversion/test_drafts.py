"""Draft layers: a conversion keeps them where llama.cpp's converter does."""

import re

import numpy as np
import pytest

import q7x2
from q7x2.conversion.calibrate import Calibration
from tests.support.calibration import read_with_gguf
from tests.support.cases import GLOBAL, LINEAR
from tests.support.conversion import TOKENS, formats_of, keys_of, random_imatrix
from tests.support.drafts import own_tensors, with_draft
from tests.support.families import assert_same_model, rewritten, write_case
from tests.support.families import folder_of as folder_of
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import relative_error
from tests.support.tiny import reference_logits


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["qwen35", "qwen35_moe", "qwen3_next", "glm4_moe"])
def test_they_are_kept_and_llama_cpp_accepts_them(name, folder_of, tmp_path):
    folder, path = with_draft(folder_of(name), tmp_path / "folder"), tmp_path / "model.gguf"
    q7x2.convert(folder, path, "F32")
    keys = {key.partition(".")[2]: value for key, (_, value) in keys_of(path).items()}
    assert (keys["block_count"], keys["nextn_predict_layers"]) == (3, 1)

    _, tensors = read_with_gguf(path)
    last, draft = (
        {key[6:]: values for key, values in tensors.items() if key.startswith(prefix)}
        for prefix in ("blk.1.", "blk.2.")
    )
    is_qwen = name.startswith("qwen")  # which stores its norms as offsets from one
    for key, values in own_tensors(is_qwen).items():
        last[f"{key}.weight"] = values + (is_qwen and values.ndim == 1)
    np.testing.assert_equal(draft, last)

    expected = reference_logits(folder_of(name), TOKENS)
    assert relative_error(llama_cpp_logits(path, TOKENS), expected) < 1e-2
    for source in (folder, path):
        assert_same_model(source, folder_of(name))
        report = q7x2.describe(source)
        assert report.ready
        assert report.unsupported == [
            "The draft model is calibrated and evaluated, but not used for decoding."
        ]


def test_a_list_of_recurrent_layers_covers_them(tmp_path):
    plain = write_case(tmp_path / "plain", "qwen35", layer_types=[GLOBAL, LINEAR])
    q7x2.convert(with_draft(plain, tmp_path / "folder", like=0), path := tmp_path / "m.gguf", "F32")
    assert keys_of(path)["qwen35.attention.recurrent_layers"][1] == [False, True, False]
    assert relative_error(llama_cpp_logits(path, TOKENS), reference_logits(plain, TOKENS)) < 1e-2


def test_deepseeks_are_left_out_as_llama_cpps_converter_leaves_them(folder_of, tmp_path):
    folder = with_draft(folder_of("deepseek_v3"), tmp_path / "folder")
    with pytest.warns(UserWarning, match=r"Left out: \d+ tensors of 'layers.2'"):
        q7x2.convert(folder, tmp_path / "model.gguf", "F32")
    assert keys_of(tmp_path / "model.gguf")["deepseek2.block_count"][1] == 2
    assert_same_model(tmp_path / "model.gguf", folder_of("deepseek_v3"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mtp.fc.weight": None}, "nothing for 'blk.2.nextn.eh_proj.weight'"),
        ({"mtp.norm.weight": np.ones(3, "f4")}, "'mtp.norm.weight' has shape (3,)"),
        ({"mtp.gate.weight": np.ones(3, "f4")}, "'mtp.gate.weight' has no place"),
    ],
)
def test_faulty_ones_are_left_out_with_the_cause(changes, cause, folder_of, tmp_path):
    def changed(tensors):
        return {name: each for name, each in (tensors | changes).items() if each is not None}

    folder = with_draft(folder_of("qwen35"), tmp_path / "folder")
    with (
        pytest.warns(UserWarning, match="Left out.*'mtp'"),
        pytest.warns(UserWarning, match=re.escape(cause)),
    ):
        q7x2.convert(rewritten(folder, folder, tensors=changed), tmp_path / "model.gguf", "F32")
    assert keys_of(tmp_path / "model.gguf")["qwen35.block_count"][1] == 2


def test_a_further_layer_that_is_no_draft_is_an_error(folder_of, tmp_path):
    fewer = {"num_hidden_layers": 1}
    folder = rewritten(folder_of("glm4_moe"), tmp_path, lambda config: config | fewer)
    with pytest.raises(q7x2.SourceError, match=r"'model\.layers\.1\..*has no place"):
        q7x2.load(folder)


@pytest.mark.filterwarnings("error:The imatrix has no entry", "ignore:.*fall back")
def test_they_need_no_imatrix_entry(tmp_path):
    plain = write_case(tmp_path / "plain", "qwen35", intermediate_size=256)
    q7x2.convert(with_draft(plain, tmp_path / "folder"), path := tmp_path / "m.gguf", "F32")
    imatrix = random_imatrix(path, without=[name for name in formats_of(path) if "blk.2." in name])
    result = q7x2.convert(path, tmp_path / "o.gguf", "IQ2_XS", imatrix, dry_run=True)
    assert [result.formats[f"blk.{n}.ffn_down.weight"] for n in (1, 2)] == ["IQ2_XS", "Q4_K"]


def test_a_size_does_not_starve_them(tmp_path, monkeypatch):
    def no_costs(self, formats):
        return {(name, format): 0.0 for name in formats for format in formats[name]}

    monkeypatch.setattr(Calibration, "costs", no_costs)
    plain = write_case(tmp_path / "plain", "qwen35", intermediate_size=256)
    folder = with_draft(plain, tmp_path / "folder")
    formats = q7x2.convert(folder, size="9bpw", dry_run=True, save_plan=tmp_path / "p.json").formats
    assert formats["blk.2.ffn_down.weight"] == "Q4_K" != formats["blk.1.ffn_down.weight"]
