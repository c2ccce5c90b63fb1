"""Tiny random checkpoints of many architectures, none of which has code of ours."""

import numpy as np
import pytest
import torch

from support.encoders import SEQUENCE, TEXTS, TOKEN, WIDTH, Reference, save_encoder
from support.oracle import error
from support.serving import served, together
from triptych import InvalidRequest
from triptych_contract.manifest import read_manifest
from triptych_export.export import ExportOptions, export

pytestmark = pytest.mark.long

BART = {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}
FUNNEL = {"block_sizes": [1, 1], "num_hidden_layers": "unset", "d_head": 16, "d_inner": 48}
XLNET = {"max_position_embeddings": "unset", "d_head": 16, "d_inner": 48}
ENDS = {"bos_token_id": 0, "eos_token_id": 2}
CASES = {
    "albert": (SEQUENCE, {"embedding_size": 16}),
    "bart": (SEQUENCE, BART),
    "convbert": (TOKEN, {"embedding_size": WIDTH}),
    "deberta-v2": (SEQUENCE, {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}),
    "dpr": ("AutoModel", {}),
    "electra": (TOKEN, {"embedding_size": 16}),
    "fnet": ("AutoModel", {}),
    "funnel": (SEQUENCE, FUNNEL),
    "llama": ("AutoModel", ENDS),
    "marian": ("AutoModel", {**BART, "decoder_start_token_id": 1}),
    "modernbert": (SEQUENCE, {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2, **ENDS}),
    "qwen3": (SEQUENCE, {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": None}),
    "t5": ("AutoModelForTextEncoding", {"d_kv": 16, "d_ff": 48}),
    "xlnet": (SEQUENCE, XLNET),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    for kind, (auto_class, changes) in CASES.items():
        save_encoder(folder / kind, kind, auto_class, **changes)
        export(str(folder / kind), folder / "models", ExportOptions(precision="fp32"))
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with served(folder / "models") as server:
        yield server.client


@pytest.mark.parametrize("kind", CASES)
def test_it_equals_transformers_alone_and_in_mixed_batches(folder, client, kind):
    auto_class = CASES[kind][0]
    reference, texts = (
        Reference(folder / kind, auto_class),
        [*TEXTS, "b", "two [SEP] one", "abcdefg"],
    )
    if auto_class in (SEQUENCE, TOKEN):
        options = {"activation": False}
        theirs = [torch.atleast_2d(reference.logits(text)).numpy() for text in texts]
    else:
        options = {"normalize": False}
        options["task"] = "embed" if kind == "dpr" else "token_embed"
        model = reference.model.encoder if kind == "marian" else reference.model
        outputs = [model(**reference.inputs(text))[0][0] for text in texts]
        theirs = [torch.atleast_2d(one).detach().numpy() for one in outputs]

    def ask(some):
        return client.encode(kind, some, **options).per_item()

    for ours in (
        ask(texts),
        [ask(text)[0] for text in texts],
        [rows for (rows,) in together(ask, texts)],
    ):
        assert max(map(error, ours, theirs)) <= 1e-4


def test_export_finds_out_how_each_may_be_batched_and_run(folder):
    manifests = {kind: read_manifest(folder / "models", kind) for kind in CASES}

    def those(test):
        return {kind for kind, manifest in manifests.items() if test(manifest)}

    assert those(lambda m: not m.encoder.pads) == {"convbert", "fnet", "funnel", "qwen3", "xlnet"}
    assert not those(lambda m: not m.fidelity)
    assert those(lambda m: not m.encoder.batches) == {"qwen3"}
    assert those(lambda m: m.encoder.counted_id is not None) == {"bart"}
    assert those(lambda m: m.pooling == "last") == {"bart", "llama", "qwen3"}
    assert {"funnel", "qwen3"} <= those(lambda m: m.runtime == "torch")
    assert those(lambda m: m.runtime == "torch") <= {"dpr", "funnel", "qwen3", "xlnet"}


def test_what_a_model_cannot_answer_is_refused(client):
    with pytest.raises(InvalidRequest, match=r"task must be one of classify$"):
        client.embed("funnel", "a")
    with pytest.raises(InvalidRequest, match="no state for each token"):
        client.score("dpr", "a", "b", score_method="maxsim")
    with pytest.raises(InvalidRequest, match="lacks the end token"):
        client.encode("bart", input_ids=np.array([0, 9, 9]))
