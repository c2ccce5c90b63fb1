"""Published checkpoints at the default precision. `make test-models` runs them all."""

import csv
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from support.encoders import SEQUENCE, TOKEN, Reference
from support.oracle import error, unit
from support.serving import served, together
from triptych_export import samples
from triptych_export.export import ExportOptions, export

pytestmark = pytest.mark.models
MINILM, NER = "sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER"
TEXTS = [
    "Hi",
    "Angela Merkel visited São Paulo 😀 in 2015.",
    "a closing </s> or [SEP] inside",
    "這是一個測試",
    *samples.sentences(samples.calibration_text())[:8],
    samples.calibration_text()[:900],
]


@pytest.fixture
def serve(tmp_path):
    @contextmanager
    def serving(source):
        """Yields a client, and the gate's limits for vectors and for classes."""
        manifest = export(source, tmp_path / "models", ExportOptions("m"))
        assert manifest.runtime == "onnxruntime"
        assert {one.passed for one in manifest.fidelity} == {True}
        exact = manifest.precisions["encoder"] == "fp32"
        with served(tmp_path / "models") as server:
            server.client._timeout_s = 900
            yield server.client, *((1e-4, 1e-4) if exact else (0.03, 0.02))

    return serving


def three_ways(ask, items):
    """In one request, alone, and from many clients at once."""
    yield ask(items)
    yield np.concatenate([ask([item]) for item in items])
    yield np.concatenate(together(lambda item: ask([item]), items))


def check_vectors(client, limit, theirs):
    for ours in three_ways(lambda texts: client.embed("m", texts), TEXTS):
        errors = list(map(error, ours, theirs))
        assert (max(errors) if limit < 0.01 else np.sqrt(np.mean(np.square(errors)))) <= limit


@pytest.mark.parametrize(
    "source", ["sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"]
)
def test_embeddings_equal_sentence_transformers(serve, source):
    with serve(source) as (client, limit, _):
        check_vectors(client, limit, SentenceTransformer(source).encode(TEXTS))


@pytest.mark.parametrize("source", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"])
def test_a_plain_encoder_gives_its_first_token_and_fills_its_context(serve, source):
    reference = Reference(source)
    with serve(source) as (client, limit, _):
        check_vectors(client, limit, [unit(reference.hidden(text)[0]) for text in TEXTS])
        got = client.encode("m", samples.prose(), pooling="mean", truncate=-1, normalize=False)
    assert got.num_input_tokens == [512]
    assert error(got.output[0], reference.hidden(samples.prose(), truncation=True).mean(0)) <= limit


@pytest.mark.parametrize(
    ("source", "second", "label"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", None, "POSITIVE"),
        ("facebook/bart-large-mnli", "This is about a film.", "entailment"),
    ],
)
def test_classes_equal_transformers(serve, source, second, label):
    reference = Reference(source, SEQUENCE)
    theirs = torch.stack([reference.logits(text, second).softmax(-1) for text in TEXTS]).numpy()
    with serve(source) as (client, _, limit):

        def ask(texts):
            return client.encode("m", texts, text_pair=second and [second] * len(texts)).output

        for ours in three_ways(ask, TEXTS):
            assert np.abs(ours - theirs).max() <= limit
        assert client.classify("m", "What a wonderful film!", text_pair=second)[0].label == label


@pytest.mark.slow
def test_reranking_equals_the_cross_encoder(serve):
    source, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Where did Merkel go?"
    documents = [*TEXTS, samples.prose()]
    theirs = CrossEncoder(source).predict([(query, text) for text in documents])
    with serve(source) as (client, _, limit):
        for ours in three_ways(lambda some: client.score("m", query, some, truncate=-1), documents):
            assert np.abs(ours - theirs).max() <= limit
        assert client.rerank("m", query, TEXTS)[0].index == 1


@pytest.mark.long
def test_minilm_equals_sentence_transformers_and_finds_banking77s_intents(serve, public_data):
    def accuracy(vectors):
        similar = vectors @ vectors.T - 9 * np.eye(len(vectors))
        return 100 * np.mean(intents[similar.argmax(1)] == intents)

    peer = SentenceTransformer(MINILM)
    with serve(MINILM) as (client, limit, _):
        check_vectors(client, limit, peer.encode(TEXTS))
        from_ids = client.embed("m", input_ids=[101, 7592, 2088, 102])
        np.testing.assert_allclose(from_ids, client.embed("m", "hello world"), atol=1e-6)
        with public_data("text/banking77_test.csv").open(newline="") as file:
            texts, intents = zip(*list(csv.reader(file))[1:], strict=True)
        intents = np.array(intents)
        ours = np.concatenate([client.embed("m", texts[:2000]), client.embed("m", texts[2000:])])
    ours, theirs = accuracy(ours), accuracy(peer.encode(list(texts)))
    print(f"Banking77, nearest neighbour: {ours:.2f}% against {theirs:.2f}%")
    assert ours == pytest.approx(theirs, abs=0.5)
    assert theirs > 80


def entities(tags):
    """People and places, as (first word, end, kind)."""
    found = []
    for at, tag in enumerate(tags):
        if kind := {"PER": "person", "LOC": "location"}.get(tag[2:], tag[2:]):
            if tag[0] == "I" and found and found[-1][1:] == (at, kind):
                found[-1] = (found[-1][0], at + 1, kind)
            else:
                found.append((at, at + 1, kind))
    return {one for one in found if one[2] in ("person", "location")}


def f1(sentences, tokens):
    """A word has its first token's label. `tokens` has each sentence's (span, label) pairs."""
    right = total = 0
    for words, labelled in zip(sentences, tokens, strict=True):
        by_start = {span[0]: label for span, label in reversed(labelled) if span[1]}
        starts = np.cumsum([0, *(len(word) + 1 for word, _ in words[:-1])])
        ours = entities([by_start.get(start, "O") for start in starts])
        truth = entities([tag for _, tag in words])
        right, total = right + len(ours & truth), total + len(ours) + len(truth)
    return 200 * right / total


def test_ner_equals_transformers_and_finds_wnuts_people_and_places(serve, public_data):
    reference = Reference(NER, TOKEN)
    theirs = torch.cat([reference.logits(text).softmax(-1) for text in TEXTS]).numpy()
    with serve(NER) as (client, _, limit):
        for ours in three_ways(lambda texts: client.encode("m", texts).output, TEXTS):
            assert np.abs(ours - theirs).max() <= limit
        blocks = public_data("text/wnut17_test.conll").read_text("utf-8").strip().split("\n\n")
        sentences = [[line.split("\t") for line in block.split("\n")] for block in blocks]
        texts = [" ".join(word for word, _ in words) for words in sentences]
        ours = [[] for _ in texts]
        for token in client.classify("m", texts):
            ours[token.index].append((token.span, token.label))
    names, theirs = reference.model.config.id2label, []
    for text in texts:
        spans = reference.tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
        best = reference.logits(text).argmax(-1).tolist()
        theirs.append([(span, names[index]) for span, index in zip(spans, best, strict=True)])
    ours, theirs = f1(sentences, ours), f1(sentences, theirs)
    print(f"WNUT-17, people and places: F1 {ours:.2f} against {theirs:.2f}")
    assert ours == pytest.approx(theirs, abs=0.5)
    assert theirs > 40
