"""Every family against transformers, llama.cpp and llama.cpp's converter."""

import functools
import json
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace

import jax
import numpy as np
import pytest

import q7x2
from q7x2.cli import main
from q7x2.models.mapping.bindings import bind
from tests.support.cases import CASES, GLOBAL, LINEAR, LOCAL, SPARSE, WINDOW
from tests.support.conversion import keys_of
from tests.support.families import (
    assert_same_model,
    in_older_spelling,
    nested,
    rewritten,
    write_case,
)
from tests.support.families import folder_of as folder_of
from tests.support.ggml import llama_cpp_logits
from tests.support.marks import slow_but_for
from tests.support.numeric import random_tokens, relative_error
from tests.support.rebalancing import randomly_rebalanced
from tests.support.tiny import reference_logits

TOKENS = random_tokens(1, 84)  # longer than a window, and than a chunk of a recurrent mixer
PREFILL = 70
every_case = pytest.mark.parametrize("name", CASES)
_NEWER_THAN_THE_CONVERTER = {"muse_glimmer", *SPARSE}
CONVERTIBLE = [name for name in CASES if name not in _NEWER_THAN_THE_CONVERTER]
forward, step = jax.jit(q7x2.forward), jax.jit(q7x2.step)

# The converter starts slowly, so one process serves all. It knows real tokenizers only, and
# needs Gemma 4's config.json as it is published, which transformers now rewrites.
CONVERT_ALL = """
import json, runpy, sys
converter = runpy.run_path(sys.argv[1])
text_model = converter["TextModel"]
text_model.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
converter["ModelBase"].load_hparams = staticmethod(
    lambda folder, is_mistral_format: json.loads((folder / "config.json").read_text())
)
for model in converter["ModelBase"]._model_classes[text_model.model_type].values():
    model.set_vocab = text_model._set_vocab_gpt2
for folder, path in json.loads(sys.argv[2]):
    sys.argv = ["convert", folder, "--outfile", path, "--outtype", "f32"]
    converter["main"]()
"""


@pytest.fixture(scope="module")
def expected(folder_of):
    return functools.cache(lambda name: reference_logits(folder_of(name), TOKENS))


@pytest.fixture(scope="module")
def gguf_of(folder_of, tmp_path_factory):
    return functools.cache(lambda name: converted(folder_of(name), tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def rebalanced_of(gguf_of):
    return functools.cache(
        lambda name: randomly_rebalanced(gguf_of(name), gguf_of(name).with_stem("rebalanced"))
    )


@pytest.fixture(scope="module")
def reference_files(folder_of, tmp_path_factory):
    if (program := shutil.which("convert_hf_to_gguf.py")) is None:
        pytest.skip("convert_hf_to_gguf.py is not on the PATH")
    root = tmp_path_factory.mktemp("reference")
    folders = {name: folder_of(name) for name in CONVERTIBLE}
    for name in ("gemma4", "gemma4_moe"):  # it takes these only beside a vision tower
        folders[name] = rewritten(folders[name], root / name, _multimodal_gemma4, nested)
    # It finds Phi-3's factors under `rope_scaling` only.
    folders["phi3"] = rewritten(folders["phi3"], root / "phi3", in_older_spelling)
    for name in ("granite4", "granite4_dense", "nemotron_moe"):  # it needs layers' published names
        folders[name] = rewritten(folders[name], root / name, in_older_spelling)
    folders["nemotron"] = rewritten(folders["nemotron"], root / "nemotron", _dense_nemotron)
    folders["lfm2"] = rewritten(folders["lfm2"], root / "lfm2", _with_block_ff_dim)
    jobs = json.dumps([(str(folders[name]), f"{root / name}.gguf") for name in folders])
    command = [sys.executable, "-c", CONVERT_ALL, program, jobs]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return {name: root / f"{name}.gguf" for name in folders}


def _with_block_ff_dim(config):
    return config | {"block_ff_dim": config["intermediate_size"]}


def _dense_nemotron(config):
    del config["num_experts_per_tok"]  # by which it knows a model with experts
    return in_older_spelling(config)


def _multimodal_gemma4(config):
    del config["architectures"]
    outer = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]}
    return outer | {"text_config": in_older_spelling(config)}


def converted(folder, target):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*q7x2[.]")
        q7x2.convert(folder, target / "model.gguf", quant="F32")
    return target / "model.gguf"


def load(source):
    """Without stop tokens, so that the files of one model share compiled code."""
    return replace(q7x2.load(source, dtype="float32"), stop_tokens=())


def stepped(model):
    """A long prefill, a padded one on top of it, and then a token at a time."""
    cache, start, logits = q7x2.init_cache(model, max_tokens=96, dtype="float32"), 0, []
    for size, count in [(PREFILL, PREFILL), (PREFILL, 9), *[(1, 1)] * 5]:
        tokens = np.pad(TOKENS[:, start : start + count], ((0, 0), (0, size - count)))
        new, cache = step(model, tokens, cache, lengths=np.array([count]))
        logits.append(np.asarray(new)[:, :count])
        start += count
    return np.concatenate(logits, axis=1)


@pytest.mark.parametrize("name", slow_but_for(["llama3", "qwen3_moe", "qwen35", "phi3"], CASES))
def test_logits_match_transformers(name, folder_of, gguf_of, rebalanced_of, expected):
    for source in (folder_of(name), gguf_of(name)):
        model = load(source)
        assert relative_error(forward(model, TOKENS), expected(name)) < 1e-4
        assert relative_error(stepped(model), expected(name)) < 1e-4
    assert relative_error(forward(load(rebalanced_of(name)), TOKENS), expected(name)) < 1e-4


@every_case
def test_llama_cpp_runs_our_file_and_its_rebalanced_one(name, gguf_of, rebalanced_of, expected):
    span = WINDOW if name == "mistral" else None  # llama.cpp has no window for this architecture
    for path in (gguf_of(name), rebalanced_of(name)):
        found = llama_cpp_logits(path, TOKENS)
        assert relative_error(found[:, :span], expected(name)[:, :span]) < 1e-2


@pytest.mark.parametrize(
    "name", slow_but_for(CASES.keys() - {"ministral3", "glm4_moe"}, CONVERTIBLE)
)
def test_the_reference_converters_file_agrees(name, reference_files, folder_of, expected):
    with q7x2.open_checkpoint(reference_files[name]) as file:
        theirs = bind(file).tensors
        with q7x2.open_checkpoint(folder_of(name)) as folder:
            ours = bind(folder).tensors
            assert theirs.keys() == ours.keys()
            # It takes llama3's original context to be 8192.
            for key in ours.keys() - ({"rope_freqs.weight"} if name == "llama3" else set()):
                np.testing.assert_allclose(ours[key].floats(), theirs[key].floats(), 1e-6, 0, key)
    # Where it loses a setting, its file is another model, of which llama.cpp is the judge.
    is_changed = name in ("llama3", "mistral", "gpt_oss", "granite4_dense")
    truth = llama_cpp_logits(reference_files[name], TOKENS) if is_changed else expected(name)
    assert relative_error(forward(load(reference_files[name]), TOKENS), truth) < 1e-4


def test_longrope_uses_its_short_factors_on_a_short_sequence(folder_of):
    truth = reference_logits(folder_of("phi3"), TOKENS[:, :32])
    found = forward(load(folder_of("phi3")), TOKENS, lengths=np.array([32]))
    assert relative_error(found[:, :32], truth) < 1e-4


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_UNUSUAL = {
    "qwen3_moe": (
        {
            "norm_topk_prob": False,
            "use_sliding_window": True,
            "sliding_window": WINDOW,
            "rope_parameters": _YARN
            | {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.3},
        },
        ["sliding window", "norm_topk_prob", "yarn_beta_fast", "yarn_beta_slow"],
    ),
    "gemma3": (
        {
            "num_hidden_layers": 2,
            "layer_types": [GLOBAL, LOCAL],
            "query_pre_attn_scalar": 20,
        },
        ["attention.sliding_window"],
    ),
    "smollm3": (
        {"no_rope_layers": [0, 1, 0, 1], "use_sliding_window": True, "sliding_window": WINDOW},
        ["sliding window", "leaves RoPE out"],
    ),
}


@pytest.mark.parametrize("name", slow_but_for(["qwen3_moe"], _UNUSUAL))
def test_what_llama_cpp_would_misread_converts_only_for_q7x2(name, tmp_path):
    changes, causes = _UNUSUAL[name]
    folder, path = write_case(tmp_path / "folder", name, **changes), tmp_path / "model.gguf"
    refusal = ".*".join([*causes, "--q7x2-only"])
    with pytest.raises(q7x2.UnsupportedError, match=refusal):
        q7x2.convert(folder, path, "F32")
    with pytest.raises(q7x2.UnsupportedError, match=refusal):
        q7x2.save(load(folder), path)
    assert not path.exists()
    assert main(["convert", str(folder), "-o", str(path), "--quant", "F32", "--q7x2-only"]) == 0
    assert relative_error(forward(load(path), TOKENS), reference_logits(folder, TOKENS)) < 1e-4
    # A GGUF has its keys already, so a copy is no worse.
    assert_same_model(q7x2.convert(path, tmp_path / "copy.gguf", "COPY").files[0], folder)


def test_yarn_betas_under_the_keys_of_earlier_releases(tmp_path):
    folder = write_case(tmp_path / "folder", "qwen2", rope_parameters=_YARN | {"beta_fast": 4.0})
    old = {"q7x2.rope.yarn_beta_fast": 4.0}
    usual = write_case(tmp_path / "usual", "qwen2", rope_parameters=_YARN)
    q7x2.convert(usual, tmp_path / "old.gguf", "F32", override_kv=old)
    assert_same_model(tmp_path / "old.gguf", folder)


_RANGE = _YARN | {"beta_fast": 4.0, "beta_slow": 2.0, "rope_theta": 1e4}
_LONG = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [3.0] * 16}
_LONG |= {"original_max_position_embeddings": 32}


@pytest.mark.filterwarnings("error::UserWarning:q7x2")
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ministral3", {"rope_parameters": _RANGE | {"llama_4_scaling_beta": 0.0}}),
        (
            "ministral3",
            {"rope_parameters": _RANGE | {"llama_4_scaling_beta": 0.1, "truncate": False}},
        ),
        ("llama3", {"rope_parameters": _RANGE | {"truncate": False}}),
        ("granite", {"rope_parameters": _RANGE}),
        ("granite_shared", {"rope_parameters": _RANGE}),
        ("llama3", {"rope_parameters": _LONG}),
        ("granite", {"rope_parameters": _LONG}),
        ("gemma3", {"num_hidden_layers": 6, "query_pre_attn_scalar": 12}),
    ],
)
def test_llama_cpp_gets_a_setting_by_its_key_or_in_a_tensor(name, changes, tmp_path):
    folder, path = write_case(tmp_path / "folder", name, **changes), tmp_path / "model.gguf"
    q7x2.convert(folder, path, "F32")
    from_file = {"yarn_beta_fast": -1.0, "yarn_beta_slow": -1.0}  # as llama.cpp's programs do
    found = llama_cpp_logits(path, TOKENS, **from_file)
    assert relative_error(found, reference_logits(folder, TOKENS)) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama3", {"rope_parameters": _RANGE | {"truncate": False}}),
        ("gemma3", {"num_hidden_layers": 6, "query_pre_attn_scalar": 12}),
    ],
)
def test_q7x2_reads_such_a_setting_back(name, changes, tmp_path):
    folder = write_case(tmp_path / "folder", name, **changes)
    found = forward(load(converted(folder, tmp_path)), TOKENS)
    assert relative_error(found, reference_logits(folder, TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen2", {"rope_parameters": _LONG}, "rope_factors_long"),
        ("qwen3", CASES["llama3"][1] | {"attention_bias": False}, "rope_freqs"),
        ("ministral3", {"sliding_window": WINDOW}, "sliding window"),
        ("gemma2", {"attn_logit_softcapping": None}, "soft cap"),
        ("gemma2", {"tie_word_embeddings": False}, "head of its own"),
        ("muse_glimmer", {"post_norm_eps": 1e-5}, "post_norm_eps"),
        ("nemotron_moe", {"hybrid_override_pattern": "M-*E"}, "dense feed-forwards beside"),
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("deepseek_v3", {"num_hidden_layers": 26, "first_k_dense_replace": 25}, "q_lora_rank"),
    ],
)
def test_other_settings_that_llama_cpp_lacks_are_refused(name, changes, cause, tmp_path):
    with pytest.raises(q7x2.UnsupportedError, match=f"{cause}.*--q7x2-only"):
        converted(write_case(tmp_path / "folder", name, **changes), tmp_path)


def test_yarn_lengthens_a_context_that_was_left_as_it_was(folder_of, tmp_path):
    """As Qwen advises. The case has YaRN from 256 tokens to 1024."""
    left = {"max_position_embeddings": 256}
    folder = rewritten(folder_of("qwen2"), tmp_path / "folder", lambda config: config | left)
    assert_same_model(folder, folder_of("qwen2"))
    path = converted(folder, tmp_path)
    assert keys_of(path)["qwen2.context_length"][1] == 1024
    # llama.cpp's converter leaves it too.
    q7x2.convert(path, tmp_path / "left.gguf", override_kv={"qwen2.context_length": 256})
    assert_same_model(tmp_path / "left.gguf", folder)


@pytest.mark.slow
def test_glm_47_flash_runs_as_deepseek(tmp_path):
    settings = {"model_type": "glm4_moe_lite", "mlp_layer_types": ["dense", "sparse"]}
    settings |= {"first_k_dense_replace": 0}  # which its class does not read
    folder = write_case(tmp_path / "folder", "deepseek_v3", **settings)
    expected = reference_logits(folder, TOKENS)
    assert relative_error(forward(load(folder), TOKENS), expected) < 1e-4
    assert relative_error(llama_cpp_logits(converted(folder, tmp_path), TOKENS), expected) < 1e-2
    rewritten(folder, folder, lambda config: config | {"mlp_layer_types": ["sparse", "dense"]})
    with pytest.raises(q7x2.UnsupportedError, match="mlp_layer_types"):
        load(folder)


def test_kimi_k2_is_deepseek_with_a_yarn_range_that_gets_a_note(folder_of, tmp_path):
    def as_kimi(config):
        config["rope_parameters"] |= {"beta_fast": 1.0, "beta_slow": 1.0}
        config["rope_parameters"]["original_max_position_embeddings"] = 256
        return config

    twin = rewritten(folder_of("deepseek_v3"), tmp_path / "twin", as_kimi)
    folder = rewritten(twin, tmp_path / "kimi", lambda config: config | {"model_type": "kimi_k2"})
    with pytest.warns(UserWarning, match="YaRN range that llama.cpp ignores"):
        q7x2.convert(folder, tmp_path / "model.gguf", "F32")
    assert_same_model(tmp_path / "model.gguf", twin)


def test_shared_keys_that_llama_cpp_would_misplace_run_but_do_not_convert(tmp_path):
    kinds = {"layer_types": [GLOBAL, LOCAL, GLOBAL], "num_kv_shared_layers": 1}
    folder = write_case(tmp_path / "folder", "gemma4", num_hidden_layers=3, **kinds)
    assert relative_error(forward(load(folder), TOKENS), reference_logits(folder, TOKENS)) < 1e-4
    with pytest.raises(q7x2.UnsupportedError, match="shares keys and values"):
        converted(folder, tmp_path)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"num_hidden_layers": 4, "sliding_window_pattern": 2}),
        ("qwen35", {"layer_types": [GLOBAL, LINEAR]}),
        ("muse_glimmer", {"num_hidden_layers": 6}),
        ("gemma4_moe", {"final_logit_softcapping": None}),
        ("gemma4", {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": 0}),
    ],
)
def test_llama_cpp_follows_unusual_settings_that_gguf_has_keys_for(name, changes, tmp_path):
    folder = write_case(tmp_path / "folder", name, **changes)
    path = converted(folder, tmp_path)
    assert relative_error(llama_cpp_logits(path, TOKENS), reference_logits(folder, TOKENS)) < 1e-2
    assert q7x2.load(path).spec == q7x2.load(folder).spec
