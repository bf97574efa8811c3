import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from q7x2.errors import ArgumentError, SourceError, UnsupportedError
from q7x2.io.sources import locate, open_container
from tests.support.containers import WEIGHTS, assert_holds, reference_gguf


@pytest.fixture(autouse=True)
def _local_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("q7x2.io.hub.fetch", lambda *_, **__: pytest.fail("asked the Hub"))


def test_files_are_recognised_by_content():
    reference_gguf("a.safetensors")
    save_file(WEIGHTS, "b.gguf")
    for name, kind in (("a.safetensors", "gguf"), ("b.gguf", "safetensors")):
        assert open_container(name).kind == kind
        assert_holds(open_container(name))


def test_home_spaces_and_accents(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mes modèles [1]").mkdir()
    save_file(WEIGHTS, tmp_path / "mes modèles [1]" / "model.safetensors")
    assert_holds(open_container("~/mes modèles [1]"))


def test_a_folder_that_looks_like_a_hub_id():
    Path("owner/name").mkdir(parents=True)
    save_file(WEIGHTS, "owner/name/model.safetensors")
    assert_holds(open_container("owner/name"))


def test_a_folder_of_gguf_files(tmp_path):
    reference_gguf("m.gguf", split_max_tensors=2)
    reference_gguf("mmproj-F16.gguf", {})
    reference_gguf("m.imatrix.gguf", {})
    assert_holds(open_container(tmp_path))
    reference_gguf("other.gguf")
    with pytest.raises(SourceError, match=r"(?s)several.*m-00001-of-00003\.gguf.*other\.gguf"):
        open_container(tmp_path)


def test_a_folder_with_only_a_tokenizer(tmp_path):
    Path("tokenizer.json").write_text("{}")
    assert locate(tmp_path, weights=False) == tmp_path
    with pytest.raises(SourceError, match="holds no safetensors or GGUF"):
        open_container(tmp_path)


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
        (b"GGUF\3\0\0\0\1", "cut off"),
        (b"\xff\0\0\0\0\0\0\0{", "cut off"),
        (b"Entry not found", "is not a (GGUF|safetensors) file"),
    ],
)
def test_failed_downloads_say_which(name, data, message):
    Path(name).write_bytes(data)
    with pytest.raises(SourceError, match=message):
        open_container(name)


@pytest.mark.parametrize("source", [".", "pytorch_model.bin"])
def test_pickles_are_never_loaded(source):
    Path("pytorch_model.bin").write_bytes(b"PK\3\4")
    with pytest.raises(UnsupportedError, match=r"pytorch_model\.bin.*use a safetensors"):
        open_container(source)


@pytest.mark.parametrize(
    "source",
    ["m", "./a/b", "../a", "~/no such", "~nobody0/a", "a/m.gguf", "a/b/c", "here/b", Path("a/b")],
)
def test_a_missing_path_is_not_a_hub_id(source):
    Path("here").mkdir()
    with pytest.raises(SourceError, match="does not exist"):
        open_container(source)


def test_paths_that_are_no_files():
    Path("link").symlink_to("gone")
    os.mkfifo("pipe")
    cases = {"link": "link to a missing", "pipe": "not a regular", "a\0": "null", "a" * 999: "long"}
    for source, message in cases.items():
        with pytest.raises(SourceError, match=message):
            open_container(source)


@pytest.mark.parametrize("source", [None, 3, ""])
def test_a_source_is_a_path_or_a_string(source):
    with pytest.raises(ArgumentError, match="path or a Hub id"):
        open_container(source)


def test_a_local_file_imports_neither_the_hubs_library_nor_jax():
    reference_gguf("m.gguf")
    program = (
        "import sys; from q7x2.io.sources import open_headers; open_headers('m.gguf'); "
        "assert not {'huggingface_hub', 'jax'} & sys.modules.keys()"
    )
    environment = {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
