"""Published embedders and rerankers, beside transformers and llama.cpp."""

import numpy as np
import pytest

import q7x2
from q7x2.io.sources import locate
from tests.support.calibration import PROSE
from tests.support.conversion import open_in_llama_cpp, run_tool
from tests.support.encoders import reference_scores, reference_states
from tests.support.numeric import relative_error

TEXTS = ["A cat sleeps on the café's sofa.", "北京 is 1,200 km away!", "Hi"]
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def sources(name, tmp_path):
    """The folder, our GGUF, and that of llama.cpp's converter."""
    folder, ours, theirs = locate(name), tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    q7x2.convert(folder, ours, "F32")
    run_tool("convert_hf_to_gguf.py", folder, "--outfile", theirs, "--outtype", "f32")
    return folder, ours, theirs


def test_minilm_embeds(tmp_path):
    folder, ours, theirs = sources("sentence-transformers/all-MiniLM-L6-v2", tmp_path)
    expected = np.array([states.mean(0) for states in reference_states(folder, TEXTS)])
    expected /= np.linalg.norm(expected, axis=-1, keepdims=True)
    for source in (folder, ours, theirs):
        found = q7x2.embed_texts(q7x2.load(source), q7x2.load_tokenizer(source), TEXTS)
        print("error", np.abs(found - expected).max())
        np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)
    with open_in_llama_cpp(ours, embedding=True) as peer:
        cosines = (peer.embed(TEXTS, normalize=True) * expected).sum(-1)
    print("cosine in llama.cpp", cosines.min())
    assert cosines.min() > 0.999


@pytest.mark.large
def test_the_cross_encoder_scores(tmp_path):
    folder, ours, theirs = sources("cross-encoder/ms-marco-MiniLM-L6-v2", tmp_path)
    query = "Where does the cat sleep?"
    expected = reference_scores(folder, query, TEXTS)
    for source in (folder, ours):
        found = q7x2.rerank(q7x2.load(source), q7x2.load_tokenizer(source), query, TEXTS)
        print("error", np.abs(found - expected).max())
        np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)
    with pytest.warns(UserWarning, match="no pooler"):
        assert q7x2.load(theirs).spec.pooling.labels == 1


@pytest.mark.large
def test_modernbert_gives_its_states_past_its_window(tmp_path):
    name, text = "answerdotai/ModernBERT-base", " ".join([PROSE, *TEXTS, PROSE.upper()])
    (expected,) = reference_states(locate(name), [text])
    assert len(expected) >= 300
    q7x2.convert(name, ours := tmp_path / "ours.gguf", "F32")
    for source in (name, ours):
        found = q7x2.forward(q7x2.load(source), [q7x2.load_tokenizer(source).encode(text)])[0]
        print("error", np.abs(found - expected).max(), relative_error(found, expected), len(found))
        assert relative_error(found, expected) < 1e-3
    with open_in_llama_cpp(ours, 512, embedding=True, pooling_type=0) as peer:
        found = np.float32(peer.embed(text))
    print("error in llama.cpp", relative_error(found, expected))
    assert relative_error(found, expected) < 1e-2


@pytest.mark.large
def test_xlm_roberta_gives_its_states(tmp_path):
    folder = locate("FacebookAI/xlm-roberta-base")
    (expected,) = reference_states(folder, [text := " ".join(TEXTS)])
    q7x2.convert(folder, tmp_path / "ours.gguf", "F32")
    for source in (folder, tmp_path / "ours.gguf"):
        found = q7x2.forward(q7x2.load(source), [q7x2.load_tokenizer(source).encode(text)])[0]
        print("error", np.abs(found - expected).max())
        np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)
