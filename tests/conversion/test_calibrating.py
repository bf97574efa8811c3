import json
import re
import shutil
import signal
import subprocess
import sys
import warnings

import gguf
import numpy as np
import pytest

import q7x2
from q7x2.cli import main
from tests.support.calibration import write_prose
from tests.support.containers import change_in_place
from tests.support.families import write_case
from tests.support.numeric import relative_error
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*fall back")
SIZE = 66_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"max_position_embeddings": 128, "intermediate_size": 64}
    return write_tiny_model(tmp_path_factory.mktemp("calibrated"), "llama", **settings)


@pytest.fixture(scope="module")
def sized(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("sized") / "sized.gguf"
    return q7x2.convert(folder, path, size=SIZE, chunks=16, save_plan=path.with_name("plan.json"))


def divergence(path, folder):
    """On text that no conversion here has seen."""
    model = q7x2.load(folder)
    chunks = np.random.default_rng(5).integers(320, size=(8, 128))
    return q7x2.evaluate(q7x2.load(path), chunks, model).kl_divergence


@pytest.mark.slow
def test_a_size_is_met_and_the_file_says_how_it_was_made(sized):
    (path,) = sized.files
    assert 0.99 * SIZE < path.stat().st_size == sized.size <= SIZE
    assert len(set(sized.formats.values()) - {"F32"}) > 1
    assert sorted(p.name for p in path.parent.iterdir()) == ["plan.json", "sized.gguf"]
    fields = gguf.GGUFReader(path).fields
    made = [fields[f"q7x2.quantize.{key}"].contents() for key in ("texts", "seed", "tokens")]
    assert made == [["self"], 0, 15 * 128]


@pytest.mark.slow
def test_feedback_beats_plain_rounding_into_the_same_plan(sized, folder, tmp_path):
    plain = q7x2.convert(
        folder, tmp_path / "plain.gguf", plan=sized.files[0].with_name("plan.json")
    )
    assert plain.formats == sized.formats
    found = divergence(sized.files[0], folder)
    assert found < 0.9 * divergence(plain.files[0], folder)
    assert sized.kl_divergence == pytest.approx(found, rel=0.4)


@pytest.mark.slow
def test_llama_cpp_runs_the_file(sized):
    llama_cpp = pytest.importorskip("llama_cpp", reason="llama.cpp comes with the `peer` extra")
    peer = llama_cpp.Llama(str(sized.files[0]), n_ctx=128, logits_all=True, verbose=False)
    peer.eval(ids := list(range(5, 25)))
    assert (
        relative_error(peer.scores[:20], q7x2.forward(q7x2.load(sized.files[0]), [ids])[0]) < 5e-2
    )


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_file(sized, folder, tmp_path, monkeypatch):
    program = """
import os, signal, sys, q7x2
from q7x2.calibration.backward import Tape
Tape.backward = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
q7x2.convert(sys.argv[1], sys.argv[2], size=int(sys.argv[3]), chunks=16)
"""
    path = tmp_path / "out.gguf"
    done = subprocess.run([sys.executable, "-c", program, folder, path, str(SIZE)])
    assert done.returncode == -signal.SIGKILL
    assert not path.exists()
    for finished in (
        "conversion.calibrate.own_chunks",
        "calibration.survey._input_sums",
    ):
        monkeypatch.setattr(f"q7x2.{finished}", lambda *_, **__: pytest.fail("It ran again."))
    # The text; two arrays for each of 9 Hessians; and the groups of each layer and of the head.
    with pytest.warns(UserWarning, match="Resuming from 22 steps"):
        q7x2.convert(folder, path, size=SIZE, chunks=16)
    assert path.read_bytes() == sized.files[0].read_bytes()
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("text", ["a", "a b c " * 20], ids=["a", "b"])
def test_a_short_text_is_refused_with_advice_that_convert_can_follow(folder, tmp_path, text):
    (path := tmp_path / "short.txt").write_text(text)
    with pytest.raises(q7x2.Error, match="Give more text, or 'self'"):
        q7x2.convert(folder, tmp_path / "out.gguf", quant="Q4_0", calibrate=path)


def test_an_impossible_size_names_the_smallest_which_is_met_exactly(folder, tmp_path):
    with pytest.raises(q7x2.Error, match="smallest possible size") as refusal:
        q7x2.convert(folder, tmp_path / "out.gguf", size="2bpw")
    assert not list(tmp_path.iterdir())
    least = int(re.search(r"size is (\d+)", str(refusal.value))[1])
    assert (
        q7x2.convert(folder, tmp_path / "o.gguf", size=least, chunks=16, dry_run=True).size == least
    )
    with pytest.raises(q7x2.Error, match="smallest possible size"):
        q7x2.convert(folder, tmp_path / "out.gguf", size=least - 1)


@pytest.mark.slow
def test_an_edited_plan_is_followed_or_its_mistake_is_named(sized, folder, tmp_path):
    plan = json.loads(sized.files[0].with_name("plan.json").read_text())

    def follow(changes):
        edited = plan | {"formats": plan["formats"] | changes}
        (tmp_path / "plan.json").write_text(json.dumps(edited), encoding="utf-16")
        return q7x2.convert(folder, tmp_path / "o.gguf", plan=tmp_path / "plan.json", dry_run=True)

    assert follow({"output.weight": " f16"}).formats == sized.formats | {"output.weight": "F16"}
    with pytest.raises(q7x2.Error, match=r"Did you mean 'output\.weight'"):
        follow({"ouput.weight": "Q8_0"})
    with pytest.raises(q7x2.Error, match="multiple of 256"):
        follow({"output.weight": "Q4_K"})


@pytest.mark.slow
def test_pins_read_patterns_as_recipes_do(sized, folder, tmp_path):
    def pinned(pattern):
        options = {"plan": sized.files[0].with_name("plan.json"), "tensor_types": {pattern: "F16"}}
        return q7x2.convert(folder, tmp_path / "o.gguf", dry_run=True, **options).formats

    assert pinned("ATTN_V") == sized.formats | {f"blk.{i}.attn_v.weight": "F16" for i in (0, 1)}
    with pytest.raises(q7x2.Error, match="not a valid regex"):
        pinned("a{99999999999}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["gemma4", "qwen35_moe"])
@pytest.mark.slow
def test_text_and_chats_calibrate_side_inputs_shared_keys_and_experts(family, tmp_path, capsys):
    source = write_case(tmp_path / "model", family)
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(7, 2500, 7))))
    chat = {"messages": [{"role": "user", "content": "Why is the sky blue? " * 40}]}
    (tmp_path / "b.jsonl").write_text(json.dumps(chat))
    texts = ["--calibrate", str(tmp_path / "a.txt"), "--calibrate", str(tmp_path / "b.jsonl")]
    path, few = tmp_path / "out.gguf", ["--text-only", "--chunks", "8"]
    assert (
        main(["convert", str(source), "-o", str(path), "--quant", "Q4_0", "--json", *texts, *few])
        == 0
    )
    reported = json.loads(capsys.readouterr().out)["kl_divergence"]
    assert gguf.GGUFReader(path).fields["q7x2.quantize.texts"].contents() == ["a.txt", "b.jsonl"]

    held_out = q7x2.text_chunks(q7x2.load_tokenizer(source), texts[1::2])[-1:]
    p, q = (np.float64(q7x2.forward(q7x2.load(each), held_out)) for each in (source, path))
    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (p, q))
    assert reported == pytest.approx((np.exp(p) * (p - q)).sum(-1).mean(), rel=1e-2)


@pytest.mark.slow
def test_the_models_own_text_fills_up_a_short_one_even_without_a_template(folder, tmp_path):
    source, path = shutil.copytree(folder, tmp_path / "source"), tmp_path / "out.gguf"
    (source / "chat_template.jinja").write_text("{{ raise_exception('Not for users.') }}")
    q7x2.convert(source, path, "Q4_0", calibrate=write_prose(tmp_path), chunks=16)
    fields = gguf.GGUFReader(path).fields
    made = [fields[f"q7x2.quantize.{key}"].contents() for key in ("texts", "tokens")]
    assert made == [["prose.txt", "self"], 15 * 128]


def test_the_imatrix_command_takes_the_models_own_text(folder, tmp_path):
    arguments = ["-f", "self", "--chunks", "16", "--ctx", "128", "-o", str(tmp_path / "i.gguf")]
    assert main(["imatrix", str(folder), *arguments]) == 0
    imatrix = q7x2.Imatrix.load(tmp_path / "i.gguf")
    assert (list(imatrix.datasets), imatrix.chunk_count, len(imatrix)) == (["self"], 16, 14)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "Q4_0", "size": "1MB"}, "only one of"),
        ({"size": "big"}, "not a size"),
        ({"calibrate": "absent.txt"}, r"absent\.txt"),
        ({"calibrate": ["self", "a.txt"]}, "not both"),
        ({"calibrate": "self", "chunks": 1}, "at least 2"),
        ({"chunks": 4}, "needs calibrate"),
        ({"calibrate": "self", "text_only": True}, "applies to calibrating on files"),
        ({"calibrate": "self", "mesh": "data=4"}, "must come from jax.make_mesh"),
    ],
)
def test_wrong_requests_are_named_and_leave_nothing(folder, tmp_path, options, message):
    with pytest.raises(q7x2.Error, match=message):
        q7x2.convert(folder, tmp_path / "out.gguf", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_dry_run_keeps_the_progress_of_a_stopped_run(folder, tmp_path, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("q7x2.conversion.calibrate.round_model", stop)
    with pytest.raises(KeyboardInterrupt):
        q7x2.convert(folder, tmp_path / "out.gguf", size=SIZE, chunks=16)
    saved = sorted(tmp_path.glob("out.gguf.resume/*"))
    assert saved
    measuring = {"dry_run": True, "save_plan": tmp_path / "plan.json"}
    q7x2.convert(folder, tmp_path / "out.gguf", size=SIZE, chunks=16, **measuring)
    assert sorted(tmp_path.glob("out.gguf.resume/*")) == saved
    (short := tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(q7x2.Error, match="tokens"):
        q7x2.convert(folder, tmp_path / "out.gguf", size=SIZE, calibrate=short)
    assert sorted(tmp_path.glob("out.gguf.resume/*")) == saved


def test_progress_goes_by_the_content_of_weights_and_text(folder, tmp_path, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    def said_by_a_run():
        with warnings.catch_warnings(record=True, action="always") as heard:
            with pytest.raises(KeyboardInterrupt):
                q7x2.convert(source, tmp_path / "out.gguf", "Q4_0", calibrate=text, chunks=2)
            return " ".join(str(warning.message) for warning in heard)

    monkeypatch.setattr("q7x2.conversion.calibrate.round_model", stop)
    source, text = shutil.copytree(folder, tmp_path / "first"), write_prose(tmp_path)
    assert "resume" not in said_by_a_run()
    source, text = source.rename(tmp_path / "moved"), text.rename(tmp_path / "moved.txt")
    (source / "model.safetensors").touch()
    assert "Resuming from" in said_by_a_run()
    change_in_place(source / "model.safetensors")
    assert "starts anew" in said_by_a_run()
    text.write_text(text.read_text(encoding="utf-8").replace("The", "Our"), encoding="utf-8")
    assert "starts anew" in said_by_a_run()
