"""Running a draft layer: its logits, its agreement in `eval`, its imatrix and its rounding."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from transformers.modeling_layers import MtpLayer

import q7x2
from q7x2.calibration.collection import Collector
from q7x2.cli import main
from q7x2.inference.batches import in_batches
from q7x2.inference.drafts import StreamedDraft, draft_batches
from q7x2.inference.evaluation import tile_logits
from q7x2.inference.load import open_streamed
from q7x2.inference.runner import Runner
from tests.support.calibration import CTX, PROSE
from tests.support.conversion import formats_of, run_tool, tensors_of
from tests.support.drafts import llama_cpp_draft_logits, transformers_logits, with_draft
from tests.support.families import folder_of as folder_of
from tests.support.families import rewritten, write_case
from tests.support.marks import slow_but_for
from tests.support.numeric import random_tokens, relative_error
from tests.support.rewriting import rewritten_gguf
from tests.support.rotations import rotate

pytestmark = pytest.mark.filterwarnings("ignore:.*fall back")
TOKENS = random_tokens(1, CTX)
FAMILIES = ["qwen35", "qwen35_moe", "qwen3_next", "glm4_moe"]
JOINING = "blk.2.nextn.eh_proj.weight"


@pytest.fixture(scope="module")
def files_of(folder_of, tmp_path_factory):
    """Gives a family's folder with a draft layer, and its float32 GGUF."""

    @cache
    def files_of(name):
        folder = with_draft(folder_of(name), tmp_path_factory.mktemp(name), noise=0.5)
        q7x2.convert(folder, path := tmp_path_factory.mktemp(name) / "model.gguf", "F32")
        return folder, path

    return files_of


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(PROSE * 4, encoding="utf-8")
    return path


def draft_logits(source, tokens=TOKENS, quant=None):
    model = open_streamed(source, quant)
    draft, runner = StreamedDraft.of(model), Runner(model, in_batches([tokens])).run()
    states = Runner(draft, draft_batches(runner)).run().states[0]
    ((_, outer),) = draft.head_tiles()
    return np.asarray(tile_logits(draft.spec, outer, states))[: len(tokens), :-1]


def run(command, source, text, *more, chunks=2):
    sizes = ["--ctx", CTX, "--chunks", chunks]
    assert main(list(map(str, [command, source, "-f", text, *sizes, *more]))) == 0


@pytest.mark.parametrize("name", slow_but_for(["qwen35"], FAMILIES))
def test_logits_are_those_of_transformers_and_llama_cpp(name, files_of):
    folder, path = files_of(name)
    _, expected = transformers_logits(folder, TOKENS)
    for source in (folder, path):
        assert relative_error(found := draft_logits(source), expected) < 1e-4
    assert relative_error(found, llama_cpp_draft_logits(path, TOKENS)) < 1e-2


def test_a_rotated_file_and_a_recipe_reach_it(files_of, tmp_path):
    folder, path = files_of("qwen35")
    rotated = rewritten_gguf(path, tmp_path / "rotated.gguf", rotate)
    assert relative_error(draft_logits(rotated), draft_logits(path)) < 1e-4
    q7x2.convert(folder, rounded := tmp_path / "rounded.gguf", "Q4_0")
    assert relative_error(draft_logits(folder, quant="Q4_0"), draft_logits(rounded)) < 1e-4


def imitating(tensors):
    """The first layer is idle, and the draft is the second once more, so the two mostly agree."""
    tensors |= {name: 0 * x for name, x in tensors.items() if name.startswith("model.layers.0.")}
    table = tensors["model.embed_tokens.weight"]
    table /= np.sqrt(np.square(table).mean(-1, keepdims=True))
    return tensors | {
        "mtp.fc.weight": np.eye(64, 128, dtype="f4"),
        "mtp.pre_fc_norm_embedding.weight": np.zeros(64, "f4"),
        "mtp.norm.weight": tensors["model.norm.weight"],
    }


def without_ones(_, arrays):
    arrays |= {name: x - 1 for name, x in arrays.items() if "nextn" in name and "norm" in name}


def swapped(_, arrays):
    arrays[JOINING] = np.roll(arrays[JOINING], 64, axis=1)


def not_finite(_, arrays):
    arrays[JOINING][0, 0] = np.nan


def test_eval_shows_a_draft_that_would_never_be_accepted(folder_of, text, tmp_path, capsys):
    folder = with_draft(folder_of("qwen35"), tmp_path / "folder")
    q7x2.convert(rewritten(folder, folder, tensors=imitating), good := tmp_path / "m.gguf", "F32")
    chunks = q7x2.text_chunks(q7x2.load_tokenizer(folder), text, CTX, 2)
    own, drafted = (logits.argmax(-1) for logits in transformers_logits(folder, chunks))
    expected = np.mean(own[:, CTX // 2 : -1] == drafted[:, CTX // 2 - 1 : -1])
    assert 0.7 < expected < 1

    faults = without_ones, swapped, not_finite
    spoilt = [rewritten_gguf(good, tmp_path / f"{fault.__name__}.gguf", fault) for fault in faults]
    sources = [*map(str, (good, *spoilt, folder_of("qwen35")))]
    options = ["-f", str(text), "--ctx", str(CTX), "--chunks", "2", "--reference", str(folder)]
    assert main(["eval", *sources, *options, "--json"]) == 0
    printed = capsys.readouterr()
    first, *others, plain = json.loads(printed.out)
    assert first["draft_agreement"] == plain["reference_draft_agreement"] == expected
    assert all(each["kl_divergence"] == 0 and each["draft_agreement"] < 0.05 for each in others)
    assert "Model 4's draft layer gives NaN" in printed.err
    assert "draft_agreement" not in plain
    for shown in (sources[:1], sources[::-4]):
        assert main(["eval", *shown, *options]) == 0
        assert capsys.readouterr().out.count(f"{expected:.2%} +/- ") == 2


def test_a_faulty_one_is_named_and_the_model_still_runs(files_of, text, tmp_path, capsys):
    def change(_, arrays):
        del arrays["blk.2.nextn.hnorm.weight"]

    run("eval", rewritten_gguf(files_of("qwen35")[1], tmp_path / "m.gguf", change), text, "--json")
    printed = capsys.readouterr()
    assert "'blk.2.nextn.hnorm.weight' is missing" in printed.err
    assert "draft_agreement" not in json.loads(printed.out)


def test_its_matrices_have_imatrix_entries(files_of, text, tmp_path):
    folder, path = files_of("glm4_moe")
    run("imatrix", folder, text, "-o", output := tmp_path / "imatrix.gguf")
    entries = q7x2.Imatrix.load(output).entries
    matrices = {
        tensor
        for tensor, (_, shape, _) in tensors_of(path).items()
        if tensor.startswith("blk.2.") and len(shape) > 1 and "embed_tokens" not in tensor
    }
    assert matrices <= entries.keys()

    inputs = {}

    def keep(module, arguments):
        if isinstance(module, MtpLayer):
            own = {
                JOINING: module.eh_proj,
                "blk.2.attn_output.weight": module.mtp_block.self_attn.o_proj,
            }
            for tensor, projection in own.items():
                projection.register_forward_pre_hook(
                    lambda _, x, key=tensor: inputs.update({key: x[0]})
                )

    with torch.nn.modules.module.register_module_forward_pre_hook(keep):
        transformers_logits(folder, q7x2.text_chunks(q7x2.load_tokenizer(folder), text, CTX, 2))
    assert len(inputs) == 2
    for tensor, x in inputs.items():
        assert entries[tensor].counts == 2 * (CTX - 1)
        assert relative_error(entries[tensor].sums[0], x.square().sum((0, 1))) < 1e-4


def test_an_imatrix_without_its_entries_is_resumed(files_of, text, tmp_path):
    _, path = files_of("qwen35")
    output, chunks = (
        tmp_path / "imatrix.gguf",
        q7x2.text_chunks(q7x2.load_tokenizer(path), text, CTX),
    )
    earlier = Collector(replace(open_streamed(path), draft=None), chunks[:1], text.name).run()
    earlier.save(output)
    for count in (2, 3):
        run("imatrix", path, text, "-o", output, "--resume", chunks=count)
    entries = q7x2.Imatrix.load(output).entries
    assert entries["blk.1.attn_q.weight"].counts == 3 * CTX
    assert entries["blk.2.attn_q.weight"].counts == 2 * (CTX - 1)


@pytest.mark.slow
def test_entries_let_both_quantizers_give_it_two_bits(text, tmp_path):
    plain = write_case(tmp_path / "plain", "qwen35", intermediate_size=256)
    q7x2.convert(with_draft(plain, tmp_path / "folder"), path := tmp_path / "m.gguf", "F32")
    run("imatrix", path, text, "-o", imatrix := tmp_path / "imatrix.gguf")
    for source in ({"imatrix": imatrix}, {"calibrate": text}):
        formats = q7x2.convert(path, quant="IQ2_XS", dry_run=True, **source).formats
        assert formats["blk.2.ffn_down.weight"] == "IQ2_XS"
    run_tool("llama-quantize", "--imatrix", imatrix, path, theirs := tmp_path / "o.gguf", "IQ2_XS")
    assert formats_of(theirs)["blk.2.ffn_down.weight"] == "IQ2_XS"


@pytest.mark.slow
def test_error_feedback_lowers_its_error(files_of, text, tmp_path):
    """Only the draft is quantized, so the main model's states are the same throughout."""
    folder, path = files_of("glm4_moe")
    options = {"quant": "Q4_0", "tensor_types": {r"^(?!blk\.2\.)|embed_tokens": "F32"}}
    q7x2.convert(folder, plain := tmp_path / "plain.gguf", **options)
    q7x2.convert(folder, ours := tmp_path / "ours.gguf", calibrate=text, chunks=2, **options)
    before, after = tensors_of(plain), tensors_of(ours)
    assert all((before[key] != after[key]) == (before[key][0] == "Q4_0") for key in before)
    tokens = q7x2.text_chunks(q7x2.load_tokenizer(folder), text, CTX, 4)
    errors = [np.abs(draft_logits(x, tokens) - draft_logits(path, tokens)) for x in (ours, plain)]
    assert np.median(errors[0]) < 0.8 * np.median(errors[1])


@pytest.mark.slow
def test_rebalancing_and_a_size_keep_it_right(files_of, text, tmp_path):
    folder, path = files_of("qwen35")
    options = {"calibrate": text, "chunks": 2, "rebalance": True}
    q7x2.convert(folder, floats := tmp_path / "floats.gguf", "F32", **options)
    assert tensors_of(floats)["blk.1.attn_q.weight"] != tensors_of(path)["blk.1.attn_q.weight"]
    expected = llama_cpp_draft_logits(path, TOKENS)
    assert relative_error(llama_cpp_draft_logits(floats, TOKENS), expected) < 1e-4
    options["tensor_types"] = {r"^(?!blk\.2\.)": "Q8_0"}  # trying every format takes a minute
    result = q7x2.convert(folder, sized := tmp_path / "sized.gguf", size="12bpw", **options)
    assert result.formats[JOINING] == "Q5_0"  # the fallback from Q4_K
    error = llama_cpp_draft_logits(sized, TOKENS) - expected
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(expected)
