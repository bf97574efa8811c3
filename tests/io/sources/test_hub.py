import errno
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from safetensors.numpy import save_file

from q7x2.errors import SourceError, UnsupportedError
from q7x2.io.hub import HubId
from q7x2.io.sources import locate, open_container, open_headers
from tests.support.containers import WEIGHTS, assert_holds, reference_gguf
from tests.support.hub import DOWN


@pytest.fixture
def small_files(hub):
    """Fills the repository with a safetensors model and with much that is not needed."""
    shard = "model-00001-of-00001.safetensors"
    small = {"config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors.index.json"}
    others = {"pytorch_model.bin", "consolidated.safetensors", "m.gguf", "trainer_state.json"}
    for name in small | others:
        (hub.remote / name).write_text(json.dumps({"weight_map": dict.fromkeys(WEIGHTS, shard)}))
    save_file(WEIGHTS, hub.remote / shard)
    return small


@pytest.fixture
def _quants(hub):
    (hub.remote / "Q4_K_M").mkdir()
    reference_gguf(hub.remote / "Q4_K_M" / "m-Q4_K_M.gguf", split_max_tensors=3)
    for tag in ("Q2_K", "Q2_K_L", "IQ2_K", "[x]"):
        reference_gguf(hub.remote / f"m-{tag}.gguf")


def test_only_needed_files_are_fetched(hub, small_files):
    assert (locate("owner/name", weights=False) / "tokenizer.json").exists()
    assert hub.fetched == small_files
    assert_holds(open_container("owner/name"))
    assert hub.fetched == small_files | {"model-00001-of-00001.safetensors"}


@pytest.mark.usefixtures("small_files")
def test_the_cache_serves_until_the_repository_changes(hub):
    first = locate("owner/name")
    hub.fetched.clear()
    assert (locate("hf://owner/name"), hub.fetched) == (first, set())
    hub.commits["main"] = "b" * 40
    assert locate("owner/name").name == "b" * 40


@pytest.mark.usefixtures("_quants")
@pytest.mark.parametrize(
    ("suffix", "files"),
    [
        (":q2_k", {"m-Q2_K.gguf"}),
        ("/m-[x].gguf", {"m-[x].gguf"}),
        (":Q4_K_M", {f"Q4_K_M/m-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)}),
        (
            "/Q4_K_M/m-Q4_K_M-00002-of-00002.gguf",
            {f"Q4_K_M/m-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)},
        ),
    ],
)
def test_one_gguf_of_a_repository_online_and_offline(hub, suffix, files):
    assert_holds(open_container("owner/name" + suffix))
    assert hub.fetched == files
    hub.failure = DOWN
    assert_holds(open_container("owner/name" + suffix))


@pytest.mark.usefixtures("_quants")
@pytest.mark.parametrize("suffix", ["", ":Q8_0", "/absent.gguf"])
def test_the_choices_are_listed(hub, suffix):
    with pytest.raises(SourceError, match=r"owner/name/m-Q2_K_L\.gguf"):
        open_container("owner/name" + suffix)
    assert not hub.fetched


def test_a_repository_with_one_gguf(hub):
    reference_gguf(hub.remote / "m.gguf")
    (hub.remote / "config.json").write_text("{}")
    assert_holds(open_container("owner/name"))


def test_a_repository_with_only_a_pickle(hub):
    for name in ("config.json", "pytorch_model.bin"):
        (hub.remote / name).write_text("{}")
    with pytest.raises(UnsupportedError, match="use a safetensors"):
        open_container("owner/name")
    assert hub.fetched == {"config.json"}


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((404, "RepoNotFound"), "neither a local path nor a repository"),
        ((404, "RevisionNotFound"), "no branch, tag or commit 'main'"),
        ((403, "GatedRepo"), "is gated"),
        ((503, ""), "HTTP 503"),
        ((429, ""), "HTTP 429"),
        (DOWN, "unreachable"),
    ],
)
def test_failures_say_which(hub, failure, message):
    hub.failure = failure
    with pytest.raises(SourceError, match=message):
        open_container("owner/name")


@pytest.mark.usefixtures("small_files")
def test_offline_needs_the_weights_in_the_cache(hub):
    folder = locate("owner/name", weights=False)
    hub.failure = DOWN
    assert locate("owner/name", weights=False) == folder
    with pytest.raises(SourceError, match="unreachable"):
        open_container("owner/name")
    hub.failure = None
    locate("owner/name")
    hub.failure = DOWN
    assert_holds(open_container("owner/name"))


@pytest.mark.usefixtures("small_files")
def test_offline_mode_and_a_full_disk_say_so(monkeypatch):
    full = Mock(side_effect=OSError(errno.ENOSPC, "No space left"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", full)
    with pytest.raises(SourceError, match=r"No space left.*HF_HOME"):
        open_container("owner/name")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SourceError, match="HF_HUB_OFFLINE"):
        open_container("owner/name")


@pytest.mark.usefixtures("small_files")
@pytest.mark.parametrize("request_", ["GET /api", "HEAD /owner", "GET /owner"])
def test_one_429_is_waited_out(hub, request_):
    hub.once[request_] = 429
    assert_holds(open_container("owner/name"))
    assert not hub.once


@pytest.mark.usefixtures("small_files")
def test_offline_after_the_repository_gained_a_commit(hub, monkeypatch):
    first = locate("owner/name")
    hub.commits |= {"main": "b" * 40, "other": "c" * 40}
    assert locate("owner/name", weights=False).name == "b" * 40
    locate("owner/name@other")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="cached commit aaaa"):
        assert locate("owner/name") == first


@pytest.mark.usefixtures("small_files")
def test_offline_after_the_branch_moved_to_a_commit_without_files(hub):
    first = locate("owner/name")
    (first.parents[1] / "refs/main").write_text("b" * 40)  # as a request for an absent file does
    hub.failure = DOWN
    with pytest.warns(UserWarning, match="cached commit aaaa"):
        assert locate("owner/name") == first


@pytest.mark.usefixtures("small_files", "_quants")
@pytest.mark.parametrize("source", ["owner/name", "owner/name:Q4_K_M"])
@pytest.mark.parametrize("tokenizer", [True, False])
@pytest.mark.parametrize("failure", [None, DOWN])
def test_cached_weights_open_from_headers_as_they_do_whole(hub, source, tokenizer, failure):
    (hub.remote / "README.md").write_text("A card")
    cache, outcomes = hub.remote.parent / "cache", []
    for opener in (open_container, partial(open_headers, tokenizer=tokenizer)):
        hub.failure = None
        assert open_headers(source, tokenizer=tokenizer).remote_bytes
        locate(source)
        for name in ("README.md",) if failure else ("tokenizer.json", "README.md"):
            for file in list(cache.rglob(name)):
                file.unlink()
        hub.failure, hub.requests = failure, []
        assert_holds(container := opener(source))
        assert (container.remote_bytes, container.unfetched) == (0, ())
        outcomes.append((container.files, sorted(hub.requests), sorted(cache.rglob("*"))))
        shutil.rmtree(cache)
    assert outcomes[0] == outcomes[1]


@pytest.mark.usefixtures("small_files")
def test_a_cached_model_takes_one_request(hub):
    locate("owner/name")
    hub.requests.clear()
    assert_holds(open_headers("owner/name"))
    assert hub.requests == [("GET", "/api/models/owner/name/revision/main")]


@pytest.mark.usefixtures("_quants")
@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3", "b" * 40])
def test_a_revision_online_and_offline(hub, revision):
    hub.commits |= dict.fromkeys(["v1.0", "refs/pr/3"], "b" * 40)
    assert locate("hf.co/owner/name:Q2_K").parts[-2:] == ("a" * 40, "m-Q2_K.gguf")
    for hub.failure in (None, DOWN):
        assert locate(f"owner/name@{revision}:Q2_K").parts[-2:] == ("b" * 40, "m-Q2_K.gguf")
    with pytest.raises(SourceError, match="unreachable"):
        locate("owner/name@absent:Q2_K")


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("hf.co/o/n:Q4_0", (None, "Q4_0", "main")),
        ("hf.co/o/n:latest", (None, None, "main")),
        ("hf.co/o/n/m.gguf", ("m.gguf", None, "main")),
        ("https://huggingface.co/o/n/", (None, None, "main")),
        ("https://huggingface.co/o/n/tree/v2", (None, None, "v2")),
        ("huggingface.co/o/n/resolve/v2/a/m%201.gguf?download=true", ("a/m 1.gguf", None, "v2")),
        ("hf://o/n@a%2Fb/m.gguf", ("m.gguf", None, "a/b")),
        ("o/n:Q4_0@v2", (None, "Q4_0", "v2")),
    ],
)
def test_spellings(text, fields):
    assert HubId.parse(text) == HubId("o/n", *fields)


@pytest.mark.parametrize("source", ["owner/name", "owner/name:Q8_0", "./remote"])
def test_drafts_are_not_candidates(hub, source):
    for name in ("m", "mtp-m", "eagle3-m", "dflash-m", "DSpark-m", "m-dspark"):
        reference_gguf(hub.remote / f"{name}-Q8_0.gguf")
    assert locate(source).name == "m-Q8_0.gguf"
    assert locate("owner/name/mtp-m-Q8_0.gguf").name == "mtp-m-Q8_0.gguf"


def test_a_model_with_its_draft_layers_inside_is_a_candidate(hub):
    reference_gguf(hub.remote / "m-MTP-Q8_0.gguf")
    assert_holds(open_container("owner/name:Q8_0"))


@pytest.mark.parametrize(
    "source",
    [
        "owner/name",
        "owner/name:Q8_0",
        "./remote",
        *(f"./remote/m.Q8_0.gguf.part{n}of2" for n in "12"),
    ],
)
def test_a_file_in_parts_is_to_be_joined(hub, source, tmp_path):
    data = reference_gguf(tmp_path / "whole").read_bytes()
    (hub.remote / "m.Q8_0.gguf.part1of2").write_bytes(data[:900])
    (hub.remote / "m.Q8_0.gguf.part2of2").write_bytes(data[900:])
    with pytest.raises(SourceError, match=r"one part of a GGUF.* > m.Q8_0.gguf$"):
        open_container(source)


@pytest.mark.usefixtures("small_files")
def test_a_fresh_process_takes_its_settings_from_the_environment(hub, tmp_path):
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    program = "from q7x2.io.sources import locate; locate('owner/name')"
    environment = settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert (tmp_path / "hub/models--owner--name/snapshots" / ("a" * 40) / "config.json").exists()


@pytest.mark.usefixtures("small_files")
@pytest.mark.parametrize("opener", [open_container, open_headers])
@pytest.mark.parametrize("is_listed", [False, True])
def test_offline_a_cache_that_another_program_filled_in_part(hub, opener, is_listed):
    (hub.remote / "modules.json").write_text("[]")
    if is_listed:
        locate("owner/name", weights=False).joinpath("modules.json").unlink()
    for file in (*hub.remote.glob("model*safetensors*"), hub.remote / "config.json"):
        huggingface_hub.hf_hub_download("owner/name", file.name)  # what AutoModel asks for
    hub.failure = DOWN
    with pytest.raises(SourceError, match=r"Missing: modules\.json.*give its folder") as refusal:
        opener("owner/name")
    assert_holds(opener(str(refusal.value).rpartition("folder: ")[2]))


@pytest.mark.usefixtures("small_files")
def test_offline_a_generator_that_transformers_fetched_opens(hub, monkeypatch):
    (hub.remote / "generation_config.json").write_text("{}")
    for file in (*hub.remote.glob("model*safetensors*"), *hub.remote.glob("*config.json")):
        huggingface_hub.hf_hub_download("owner/name", file.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_holds(open_container("owner/name"))


@pytest.mark.usefixtures("small_files")
@pytest.mark.parametrize(
    ("failing", "failure", "message"),
    [
        ("", (403, "GatedRepo"), "is gated.*HF_HUB_OFFLINE=1"),
        ("", (401, ""), "HF_HUB_OFFLINE=1"),
        ("", (404, "RepoNotFound"), "nor a repository"),
        ("HEAD", (500, ""), "commit bbbb.* cannot be fetched"),
        ("HEAD", DOWN, "commit bbbb.* cannot be fetched"),
        ("GET /owner", (403, ""), "HTTP 403"),
    ],
)
def test_an_error_while_updating_gives_no_old_commit(hub, failing, failure, message):
    locate("owner/name")
    (hub.remote / "config.json").write_text('{"new": 1}')
    hub.commits["main"], hub.failing, hub.failure = "b" * 40, failing, failure
    with pytest.raises(SourceError, match=message):
        locate("owner/name")


@pytest.mark.usefixtures("small_files")
@pytest.mark.parametrize("failure", [DOWN, (503, "")])
def test_an_unreachable_hub_falls_back_and_says_so(hub, failure):
    first, hub.failure = locate("owner/name"), failure
    with pytest.warns(UserWarning, match="cached commit aaaa"):
        assert locate("owner/name") == first


@pytest.mark.usefixtures("small_files")
@pytest.mark.parametrize("failing", ["GET /api", "HEAD /owner", "GET /owner", "-00001.safetensors"])
@pytest.mark.parametrize("wait", [{"Retry-After": 86400}, {"RateLimit": '"api";r=0;t=86400'}])
def test_a_days_wait_is_an_error(hub, failing, wait):
    hub.failing, hub.failure, hub.wait = failing, (429, ""), wait
    with pytest.raises(SourceError, match="wait of 86,400 seconds, over the limit of 300"):
        open_headers("owner/name")
    _http.time.sleep.assert_not_called()


@pytest.mark.usefixtures("small_files")
def test_other_programs_requests_keep_their_waits(hub):
    locate("owner/name")
    hub.once["pytorch_model"], hub.wait = 429, {"Retry-After": 86400}
    url = huggingface_hub.hf_hub_url("owner/name", "pytorch_model.bin")
    assert _http.http_backoff("GET", url, retry_on_status_codes=429).status_code == 200
