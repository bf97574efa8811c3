import json
import re
import shutil
from functools import partial

import jax
import numpy as np
import pytest
import torch
import transformers

import q7x2
from q7x2.cli import main
from q7x2.inference.streaming import ResidentModel, _head_inputs
from tests.support.calibration import CTX, PROSE, interrupt_imatrix
from tests.support.containers import change_in_place


@pytest.fixture(scope="module")
def model(tiny_routed):
    return q7x2.load(tiny_routed)


@pytest.fixture
def command(tiny_routed, prose, tmp_path):
    def run(output, *flags, chunks=4):
        start = ("imatrix", tiny_routed, "-f", prose, "--ctx", CTX, "--chunks", chunks)
        return main(list(map(str, (*start, "-o", tmp_path / output, *flags))))

    return run


def test_padding_is_masked(model, tiny_routed, chunks):
    rows = [chunks[0].tolist(), chunks[1, :9].tolist(), chunks[2, :1].tolist()]
    imatrix = q7x2.collect_imatrix(model, rows)

    oracle, seen = transformers.AutoModelForCausalLM.from_pretrained(tiny_routed), []
    projection = oracle.model.layers[1].self_attn.o_proj
    projection.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    with torch.no_grad():
        for row in rows:
            oracle(torch.tensor([row]))
    found = imatrix.importance("blk.1.attn_output.weight", (64, 64))
    np.testing.assert_allclose(found, torch.cat(seen).square().mean(0), rtol=1e-3)
    for row in imatrix.statistics():
        assert row.inputs == (CTX + 10) * (2 if row.experts > 1 else 1)


def test_the_head_is_not_computed(model, chunks):
    head = partial(_head_inputs.__wrapped__, model.spec, ResidentModel.of(model).outer)
    x, logits = np.ones((1, CTX, model.spec.width), "f4"), f"1x{CTX}x{model.spec.vocab_size}xf32"
    assert logits in jax.jit(q7x2.forward).lower(model, chunks[:1]).as_text()
    assert logits not in jax.jit(head).lower(np.ones((1, CTX), bool), x).as_text()


def test_totals_that_were_shown_stay_whole(model, chunks):
    seen = []
    last = q7x2.collect_imatrix(model, chunks, after_chunk=seen.append)
    assert [each.chunk_count for each in seen] == [1, 2, 3, 4]
    assert seen[1].statistics() == q7x2.collect_imatrix(model, chunks[:2]).statistics()
    assert seen[-1] is last


def test_a_tied_head_gets_no_entry(model, chunks):
    with pytest.warns(UserWarning, match="no entry"):
        assert "output.weight" not in q7x2.collect_imatrix(model, chunks, process_output=True)


def test_nan_names_the_first_tensor(model, chunks):
    def spoil(path, leaf):
        return leaf.at[1, 0].set(np.nan) if "ffn_norm" in jax.tree_util.keystr(path) else leaf

    with pytest.raises(q7x2.ArgumentError, match=r"'blk.1.ffn_gate_inp.weight' have NaN"):
        q7x2.collect_imatrix(jax.tree.map_with_path(spoil, model), chunks)


@pytest.mark.parametrize("bad", [[], [[]], [1, 2], "text", [[0.5]], None, [[320]], [[-1]]])
def test_bad_chunks(model, bad):
    with pytest.raises(q7x2.ArgumentError):
        q7x2.collect_imatrix(model, bad)


def test_resuming(model, chunks, tiny_llama):
    half = q7x2.collect_imatrix(model, chunks[:2], datasets="a")
    whole = q7x2.collect_imatrix(model, chunks, resume=half)
    assert whole.statistics() == q7x2.collect_imatrix(model, chunks).statistics()
    assert (half.chunk_count, whole.chunk_count, whole.datasets) == (2, 4, ("a",))
    for message, arguments, options in [
        ("collected from a", (model, chunks), {"datasets": "b"}),
        ("2 chunks already", (model, chunks[:1]), {}),
        ("not the first of this text", (model, chunks[::-1]), {}),
        ("another length", (model, [chunks[0], chunks[1, :9]]), {}),
        ("blk.0.ffn_down.weight", (q7x2.load(tiny_llama), chunks), {}),
    ]:
        with pytest.raises(q7x2.ArgumentError, match=message):
            q7x2.collect_imatrix(*arguments, resume=half, **options)


def test_the_command_resumes_after_an_interrupt(command, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        interrupt_imatrix(patch, after_chunks=2)
        assert command("out", "--save-every", 0) == 130
    assert [path.name for path in tmp_path.iterdir()] == ["out.resume"]
    assert command("out") == 1
    assert "--resume" in capsys.readouterr().err
    assert command("out", "--resume", chunks=3) == command("out", "--resume") == 0
    assert "after 2 chunks" in capsys.readouterr().err
    assert command("whole") == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "whole"]
    whole, resumed = (q7x2.Imatrix.load(tmp_path / name) for name in ("whole", "out"))
    for expected, found in zip(whole.statistics(), resumed.statistics(), strict=True):
        assert found.name == expected.name
        assert found[1:] == pytest.approx(expected[1:], rel=1e-6)


def test_an_imatrix_without_fingerprints_can_be_extended(command, tmp_path, capsys):
    assert command("out", chunks=2) == 0
    q7x2.Imatrix.load(saved := tmp_path / "out").merge().save(saved)
    assert b"q7x2." not in saved.read_bytes()
    assert command("out", "--resume") == 0
    said = capsys.readouterr().err
    assert "after 2 chunks" in said
    assert "does not record the weights" in said
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert q7x2.Imatrix.load(tmp_path / "out").chunk_count == 4


def test_other_texts_or_weights_are_not_resumed(tiny_routed, tmp_path, capsys):
    source, out = shutil.copytree(tiny_routed, tmp_path / "model"), tmp_path / "out"
    (a := tmp_path / "a.txt").write_text(PROSE[:60])
    (b := tmp_path / "b.txt").write_text(PROSE[60:], encoding="utf-8")

    def said(first, second, *flags, chunks=3):
        texts = ("-f", first, "-f", second, "--ctx", CTX, "--chunks", chunks)
        status = main(list(map(str, ("imatrix", source, *texts, "-o", out, "--resume", *flags))))
        return f"{status}: {capsys.readouterr().err.splitlines()[-1]}"

    assert said(a, b, chunks=2).startswith("0:")
    before = out.read_bytes()
    assert re.match("1: .*collected from a.txt, b.txt", said(b, a))
    assert re.match("1: .*other weights", said(a, b, "--quant", "Q8_0"))
    a.write_text(PROSE[:60].upper())
    assert re.match("1: .*not the first of this text", said(a, b))
    a.write_text(PROSE[:60])
    change_in_place(source / "model.safetensors")
    assert re.match("1: .*other weights", said(a, b))
    assert out.read_bytes() == before
    change_in_place(source / "model.safetensors")  # back again
    assert said(a, b).startswith("0:")


def test_a_strangers_file_is_not_taken_for_progress(command, tmp_path):
    (path := tmp_path / "out.resume").write_text("my own notes")
    assert command("out", "--overwrite") == 1
    assert path.read_text() == "my own notes"


def test_the_name_of_the_older_format_draws_a_warning(command, capsys):
    assert command("out.dat") == 0
    assert re.search(r"warning: \S+out.dat will hold GGUF", capsys.readouterr().err)


def test_the_command_protects_files(command, prose, tiny_routed, tmp_path, capsys):
    (tmp_path / "out").write_text("old")
    assert command("out") == 1
    assert (tmp_path / "out").read_text() == "old"
    assert command(prose, "--overwrite") == command(tiny_routed / "config.json", "--overwrite") == 1
    assert capsys.readouterr().err.count("an input") == 2


def test_the_command_merges_and_shows(model, chunks, tmp_path, capsys):
    first, both = str(tmp_path / "first"), str(tmp_path / "both")
    q7x2.collect_imatrix(model, [chunks[0, :1]] * 2 + [chunks[0]], datasets="a").save(first)
    assert main(["imatrix", first, "--merge", first, "-o", both, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["chunk_count"], report["tensors"][0]["inputs"]) == (6, 2 * (CTX + 2))

    sparse = q7x2.Imatrix("\x1b[2J")
    sparse.add_experts("blk.0.ffn_up_exps.weight", np.ones((2, 8)), np.array([0, 2]), 4)
    sparse.save(first)
    assert main(["imatrix", first, "--show"]) == 0
    shown = capsys.readouterr().out
    assert "2/4" in shown
    assert "reached 2 of 4" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("flags", [[], ["-f", "t"], ["-o", "o"], ["-f", "t", "--merge", "m"]])
def test_wrong_usage(flags):
    with pytest.raises(SystemExit, match="2"):
        main(["imatrix", "model", *flags])
