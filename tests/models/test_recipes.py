import re
import shutil
import subprocess
from dataclasses import dataclass, field

import numpy as np
import pytest

from q7x2.errors import ArgumentError, SourceError, UnsupportedError
from q7x2.io.container import TensorInfo
from q7x2.io.gguf.writer import write_gguf
from q7x2.models.recipes import (
    RECIPES,
    Choice,
    Recipe,
    choose_formats,
    fallback,
    get_recipe,
    is_quantizable,
    writing_order,
)

QUANTIZE = shutil.which("llama-quantize")
needs_oracle = pytest.mark.skipif(not QUANTIZE, reason="llama-quantize is not on the PATH")
SHARED_RECIPES = [name for name in RECIPES if name not in ("MXFP4", "NVFP4", "Q2_0")]
# One recipe for each kind of rule.
SAMPLE = "IQ1_S IQ2_M Q2_K Q2_K_S IQ3_XS IQ3_M Q3_K_M IQ4_XS Q4_K_S Q4_K_M MXFP4_MOE"

ATTENTION = "attn_q attn_k attn_v attn_output"
DENSE = "ffn_gate ffn_up ffn_down"
ROUTED = "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps"
SHARED = "ffn_gate_shexp ffn_up_shexp ffn_down_shexp"
DELTA = "attn_qkv attn_gate ssm_conv1d ssm_ba ssm_out"
MAMBA = "ssm_in ssm_conv1d ssm_norm ssm_out"
SHORT_CONVOLUTION = "shortconv.in_proj shortconv.conv shortconv.out_proj"
SSM_KEYS = {
    f"ssm.{key}": 4
    for key in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")
}
ODD_NAMES = """attn_kv_b attn_k_b attn_q_a ffn_gate_up_exps ffn_gate_inp_shexp altup_proj laurel_l
shortconv.conv shortconv.in_proj attn_rel_b time_mix_w1 time_mix_a0 time_mix_g2 time_mix_first
time_mix_decay_w1 time_mix_lerp_fused time_mix_key ssm_conv1d_q cross_attn_v rel_pos_h patch_embd
patch_merger position_embd sam.neck.0 sam.net_2 sam.pos_embd attn_q_norm ffn_down"""


@dataclass
class Model:
    """A model's skeleton. Its layers take the entries of `pattern` in turn."""

    architecture: str = "llama"
    layers: int = 18
    pattern: tuple = (f"{ATTENTION} {DENSE}",)
    key_heads: int | list = 8
    experts: int = 0
    columns: int = 256
    outside: str = "token_embd output"
    keys: dict = field(default_factory=dict)

    @property
    def metadata(self):
        keys = {
            "block_count": self.layers,
            "context_length": 64,
            "embedding_length": 256,
            "attention.head_count": 8,
            "attention.head_count_kv": self.key_heads,
            "attention.layer_norm_epsilon": 1e-5,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "expert_count": self.experts,
            "expert_used_count": min(self.experts, 2),
        } | self.keys
        prefixed = {f"{self.architecture}.{key}": value for key, value in keys.items()}
        return {"general.architecture": self.architecture} | prefixed

    @property
    def tensors(self):
        shapes = {f"{name}.weight": (2,) for name in self.outside.split()}
        for layer in range(self.layers):
            for name in self.pattern[layer % len(self.pattern)].split():
                shapes[f"blk.{layer}.{name}.weight"] = (2, 2) if "_exps" in name else (2,)
        shapes |= {"output_norm.weight": (), "blk.0.row.weight": (1,), "blk.0.ffn_up.bias": (2,)}
        return {
            name: TensorInfo(name, "F16", (*rows, self.columns)) for name, rows in shapes.items()
        }

    def choose(self, recipe, **options):
        return choose_formats(self.tensors, self.metadata, recipe, **options)

    def write(self, path):
        write_zeros(path, self.metadata, list(self.tensors.values()))
        return path


MODELS = {
    "dense": Model(),
    "grouped-tied": Model(key_heads=2, outside="token_embd per_layer_token_embd"),
    "8-experts": Model(experts=8, pattern=(f"{ATTENTION} {ROUTED}",)),
    "32-experts": Model("qwen3moe", experts=32, pattern=(f"{ATTENTION} {ROUTED}",)),
    "shared-experts": Model("qwen2moe", experts=3, pattern=(f"{ATTENTION} {ROUTED} {SHARED}",)),
    "fused": Model("phi2", pattern=("attn_qkv attn_output ffn_up ffn_down",)),
    "falcon": Model("falcon", 32, ("attn_qkv attn_output ffn_up ffn_down",), key_heads=1),
    "hybrid": Model(
        "qwen3next",
        pattern=(f"{DELTA} {ROUTED} {SHARED}",) * 3 + (f"{ATTENTION} {ROUTED} {SHARED}",),
        experts=16,
        keys=SSM_KEYS,
    ),
    "alternating": Model("jamba", 18, ("ssm_in", ATTENTION, DENSE), [0, 2, 0] * 6, keys=SSM_KEYS),
    "mamba-2": Model(
        "granitehybrid",
        pattern=(f"{MAMBA} {ROUTED} {SHARED}",) * 2 + (f"{ATTENTION} {ROUTED} {SHARED}",),
        key_heads=[0, 0, 2] * 6,
        experts=16,
        keys=SSM_KEYS,
    ),
    "short-convolution": Model(
        "lfm2",
        pattern=(f"{SHORT_CONVOLUTION} {DENSE}",) * 2 + (f"{ATTENTION} {DENSE}",),
        key_heads=[0, 0, 2] * 6,
        outside="token_embd token_embd_norm",
        keys={"shortconv.l_cache": 3, "feed_forward_length": 256},
    ),
    "per-layer-heads": Model(key_heads=[2] + [8] * 17),
    "65b": Model(layers=80),
    "70b": Model(layers=80, key_heads=1),
    "70b-ungrouped": Model("qwen2", layers=80),
    "rows-of-576": Model(columns=576),
    "rows-of-48": Model(columns=48, outside=""),
    "odd-names": Model(
        layers=2,
        pattern=(ODD_NAMES,),
        outside="token_embd per_layer_token_embd output per_layer_model_proj token_types",
    ),
}
OPTIONS = [
    {"pure": True},
    {"pure": True, "tensor_types": [("attn_q", "q8_0")], "output_type": "q5_0"},
    {"output_type": "q4_1"},
    {"embedding_type": "bf16"},
    {"output_type": "q5_K", "embedding_type": "iq4_xs"},
    {"tensor_types": [(r"blk\.[0-2]\.(attn_v|ffn_down|ffn_up)", "q8_0"), ("FFN_UP", "iq2_xs")]},
    {"tensor_types": [("embd|output|norm", "f16")], "output_type": "q5_1"},
]
FLAGS = {"output_type": "--output-tensor-type", "embedding_type": "--token-embedding-type"}
ROW = re.compile(
    r"^\[ *\d+/ *\d+\] (\S+) +- \[.*\], type = +(\w+), size = [^(\n]*(?:\((\w+)\))?", re.M
)


def write_zeros(path, metadata, infos):
    with path.open("wb") as stream:
        write_gguf(stream, metadata, infos, (np.zeros(info.nbytes, np.uint8) for info in infos))


@pytest.fixture(scope="module")
def imatrix(tmp_path_factory):
    """One entry is enough: the mix asks only whether there is an imatrix."""
    path = tmp_path_factory.mktemp("recipes") / "imatrix.gguf"
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": ["none"],
        "imatrix.chunk_count": 1,
        "imatrix.chunk_size": 1,
    }
    write_zeros(
        path, metadata, [TensorInfo(f"x.{end}", "F32", (1,)) for end in ("in_sum2", "counts")]
    )
    return path


def dry_run(path, recipe, imatrix=None, pure=False, tensor_types=(), **types):
    flags = ["--pure"] * pure + (["--imatrix", imatrix] if imatrix else [])
    for pattern, format in tensor_types:
        flags += ["--tensor-type", f"{pattern}={format}"]
    for option, format in types.items():
        flags += [FLAGS[option], format]
    command = [QUANTIZE, "--dry-run", *flags, path, recipe]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)


def compare(model, path, recipe, imatrix=None, **options):
    """Checks the choices against llama-quantize's, and tells whether it made any."""
    choices = model.choose(recipe, has_imatrix=bool(imatrix), **options)
    run = dry_run(path, recipe, imatrix, **options)
    if refusal := re.search(r"no tensor type fallback is defined for type (\w+)", run.stderr):
        assert refusal[1].upper() in {c.wanted for c in choices.values() if c.wanted != c.format}
        return False
    assert run.returncode == 0, run.stderr[-500:]
    expected = [(name, (new or old).upper()) for name, old, new in ROW.findall(run.stderr)]
    assert [(name, choice.format) for name, choice in choices.items()] == expected, recipe
    fallen = re.findall(r"warning: (\S+) .*required for type +(\w+)", run.stderr)
    assert {name: format.upper() for name, format in fallen} == {
        name: choice.wanted for name, choice in choices.items() if choice.wanted != choice.format
    }, recipe
    if not imatrix:
        needed = any(choice.needs_imatrix for choice in choices.values())
        assert needed == ("will require an imatrix" in run.stderr), recipe
    return True


def formats(choices, kind):
    return [choice.format for name, choice in choices.items() if f".{kind}." in name]


@needs_oracle
@pytest.mark.parametrize("name", MODELS)
def test_mixes_match_llama_quantize(name, tmp_path, imatrix):
    model, path = MODELS[name], MODELS[name].write(tmp_path / "model.gguf")
    in_full = name in ("dense", "grouped-tied", "8-experts", "falcon", "70b", "rows-of-576")
    for recipe in SHARED_RECIPES if in_full else SAMPLE.split():
        compare(model, path, recipe)
    for recipe in SHARED_RECIPES if name == "dense" else ("IQ3_XXS", "IQ4_NL", "Q4_0"):
        compare(model, path, recipe, imatrix)


@needs_oracle
@pytest.mark.parametrize("name", ["dense", "grouped-tied", "shared-experts"])
def test_options_match_llama_quantize(name, tmp_path):
    model, path = MODELS[name], MODELS[name].write(tmp_path / "model.gguf")
    for options in OPTIONS:
        for recipe in ("Q4_K_M", "IQ3_XS", "F16"):
            assert compare(model, path, recipe, **options)


@needs_oracle
@pytest.mark.parametrize("architecture", ["llama-embed", "deci", "olmo", "jais2", "qwen3"])
@pytest.mark.parametrize("layers", [68, 80])
def test_70b_is_told_as_llama_cpp_tells_it(architecture, layers, tmp_path):
    model = Model(architecture, layers, ("attn_v",), key_heads=2)
    assert compare(model, model.write(tmp_path / "model.gguf"), "Q3_K_S")


def test_recipes_are_found_by_any_case_and_alias():
    assert get_recipe("q4_k") == Recipe("Q4_K_M", "Q4_K", 15)
    assert get_recipe("IQ2_m") == Recipe("IQ2_M", "IQ2_S", 29)
    assert get_recipe("nvfp4") == Recipe("NVFP4", "NVFP4", 39)
    assert get_recipe("copy") == Recipe("COPY", None, None)


def test_q4_k_m_favours_the_ends_and_every_third_layer():
    choices = Model("unheard-of", layers=8).choose("Q4_K_M")
    expected = ["Q6_K", "Q4_K", "Q4_K", "Q6_K", "Q4_K", "Q4_K", "Q6_K", "Q6_K"]
    assert formats(choices, "attn_v") == formats(choices, "ffn_down") == expected
    assert choices["output.weight"].format == "Q6_K"
    assert choices["token_embd.weight"].format == "Q4_K"
    assert choices["output_norm.weight"] == Choice("F16", "F16", False, False)


@pytest.mark.parametrize("recipe", ["MXFP4", "NVFP4"])
def test_fp4_recipes_raise_only_the_head(recipe):
    choices = Model().choose(recipe)
    assert choices.pop("output.weight").format == "Q6_K"
    assert {choice.format for choice in choices.values() if choice.quantizable} == {recipe}


def test_an_imatrix_is_needed_only_for_what_is_encoded_in_the_layers():
    choices = Model().choose("Q2_K_S")
    assert choices["blk.0.attn_q.weight"] == Choice("Q2_K", "Q2_K", True, True)
    assert choices["blk.0.ffn_down.weight"] == Choice("Q4_K", "Q4_K", False, True)
    assert choices["token_embd.weight"] == Choice("Q2_K", "Q2_K", False, True)
    copied = {"w.weight": TensorInfo("w.weight", "IQ1_S", (2, 256))}
    assert not choose_formats(copied, {}, "IQ1_S")["w.weight"].needs_imatrix


def test_integer_tables_are_kept():
    tensors = {"ids.weight": TensorInfo("ids.weight", "I32", (2, 256))}
    assert choose_formats(tensors, {}, "Q8_0")["ids.weight"] == Choice("I32", "I32", False, False)


@pytest.mark.parametrize(
    ("format", "columns", "expected"),
    [
        ("q4_k", 512, "Q4_K"),
        ("Q4_K", 576, "Q5_0"),
        ("IQ2_S", 576, "IQ4_NL"),
        ("Q6_K", 48, "F16"),
        ("BF16", 7, "BF16"),
        # llama-quantize stops at these.
        ("Q8_0", 48, "F16"),
        ("Q1_0", 576, "Q4_0"),
        ("NVFP4", 96, "IQ4_NL"),
    ],
)
def test_fallback(format, columns, expected):
    assert fallback(format, columns) == expected


def test_pure_and_forced_formats_fall_back_too():
    choices = Model(columns=576).choose("Q4_K_M", pure=True, output_type="Q6_K")
    assert choices["blk.0.attn_v.weight"] == Choice("Q5_0", "Q4_K", False, True)
    assert choices["output.weight"] == Choice("Q8_0", "Q6_K", False, True)


def test_tensor_types_without_effect_are_announced():
    notes = []
    Model().choose("BF16", tensor_types=[("attn_q", "Q8_0")], notes=notes)
    assert notes == ["Tensor types by name have no effect with BF16."]


def test_only_weight_matrices_are_quantizable():
    assert is_quantizable("blk.0.ffn_up.weight", (2, 32))
    assert not is_quantizable("blk.0.ffn_up.weight", (1, 32))
    assert not is_quantizable("blk.0.ffn_up_exps.bias", (2, 32))
    assert not is_quantizable("blk.0.ffn_gate_inp.weight", (2, 32))


def test_layers_are_written_last_and_by_number():
    names = ["output.weight", "token_embd.weight", "blk.2.a", "blk.2.b", "blk.10.a"]
    assert writing_order(reversed(names)) == names


@pytest.mark.parametrize(
    ("recipe", "options", "error", "message"),
    [
        ("q4km", {}, UnsupportedError, "'q4km'. Did you mean Q4_K_M"),
        ("Q4_0", {"output_type": "Q4_K_M"}, UnsupportedError, "'Q4_K_M'. Did you mean Q4_K"),
        ("Q4_0", {"embedding_type": "I8"}, UnsupportedError, "'I8'"),
        ("Q4_0", {"tensor_types": [("unmatched", "Q9")]}, UnsupportedError, "'Q9'"),
        ("Q4_0", {"tensor_types": [("*attn", "Q8_0")]}, ArgumentError, r"'\*attn'"),
    ],
)
def test_bad_arguments_are_named(recipe, options, error, message):
    with pytest.raises(error, match=message):
        Model().choose(recipe, **options)


def test_a_bad_count_in_the_metadata_is_named():
    with pytest.raises(SourceError, match=r"llama\.attention\.head_count_kv"):
        Model(key_heads=[]).choose("Q4_0")
