"""Checkpoints that look like ordinary ones, and are honoured or refused by name."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer

from support import deepseek, encoders, tiny
from support.serving import served
from triptych import TriptychError
from triptych_export import samples
from triptych_export.checkpoint import Checkpoint, open_checkpoint
from triptych_export.export import ExportOptions, export
from triptych_export.language_models import generates, open_within
from triptych_export.tokenizer import open_tokenizer

FP32 = ExportOptions(precision="fp32")


@pytest.mark.parametrize("kind", ["gpt2", "opt", "llama", "qwen2", "t5"])
def test_a_decoder_without_its_causal_mask_never_generates(tmp_path, kind):
    def checkpoint(is_causal):
        values = {"model_type": kind, "is_causal": is_causal}
        (tmp_path / "config.json").write_text(json.dumps(values))
        return open_checkpoint(str(tmp_path))

    assert generates(checkpoint(True))
    bidirectional = checkpoint(False)
    assert not generates(bidirectional)
    with pytest.raises(TriptychError, match="is_causal False is not implemented"):
        open_within(bidirectional, bidirectional.config(), "language_model.")


@pytest.mark.long
def test_a_bidirectional_qwen2_is_served_as_an_encoder(tmp_path):
    source = deepseek.save_llama(tmp_path / "both", "Qwen2", is_causal=False)
    export(str(source), tmp_path / "models", FP32)
    texts = ["one text", "one that is longer"]
    with served(tmp_path / "models") as server:
        found = server.client.encode("both", texts, task="token_embed", normalize=False).per_item()
    reference = encoders.Reference(source)
    for text, hidden in zip(texts, found, strict=True):
        np.testing.assert_allclose(hidden, reference.hidden(text), atol=1e-4)
    assert not np.allclose(found[0][0], found[1][0], atol=1e-3)


def test_a_checkpoint_with_only_a_sentencepiece_model_exports(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(samples.prose().splitlines()),
        model_writer=model,
        vocab_size=200,
        minloglevel=2,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
    )
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=300, decoder_start_token_id=0, **sizes)
    tiny.redraw(transformers.T5ForConditionalGeneration(config)).save_pretrained(tmp_path / "t5")
    (tmp_path / "t5/spiece.model").write_bytes(model.getvalue())

    export(str(tmp_path / "t5"), tmp_path / "models", replace(FP32, skip_verify=True))
    stored = Tokenizer.from_file(str(tmp_path / "models/t5/1/tokenizer.json"))
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    text = "The house is small."
    assert stored.encode(text).ids == pieces.encode(text, add_eos=True)


def test_a_hub_id_gets_the_tokenizer_that_transformers_chooses_by_its_name(tmp_path):
    """GPT2Tokenizer drops the file's normalizer, and the class for BLIP-2's names keeps it."""
    name, commit = "Salesforce/blip2-opt-2.7b", "a" * 40
    folder = tmp_path / "models--Salesforce--blip2-opt-2.7b" / "snapshots" / commit
    transformers.Blip2Config().save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    strip = {"type": "Strip", "strip_left": False, "strip_right": True}
    tiny.edit_json(folder / "tokenizer.json", normalizer=strip)
    load, text = transformers.AutoTokenizer.from_pretrained, "Answer: "
    by_name = load(name, revision=commit, cache_dir=tmp_path, local_files_only=True).encode(text)
    by_path = load(folder).encode(text)

    assert by_name != by_path
    assert open_tokenizer(Checkpoint(name, commit, folder))[0].encode(text).ids == by_name
    assert open_tokenizer(open_checkpoint(str(folder)))[0].encode(text).ids == by_path


@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("config.json", {"model_type": "bert", "architectures": ["HF_ColBERT"]}),
        ("config_sentence_transformers.json", {"query_prefix": "[Q] ", "document_prefix": "[D] "}),
        ("config_sentence_transformers.json", {"model_type": "ColBERT"}),
        ("config_sentence_transformers.json", {"model_type": "MultiVectorEncoder"}),
    ],
    ids=["Stanford", "PyLate", "PyLate 3", "sentence-transformers"],
)
def test_colbert_is_refused_by_name(tmp_path, file, values):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    (tmp_path / file).write_text(json.dumps(values))
    with pytest.raises(TriptychError, match=r"is a ColBERT model.*markers"):
        export(str(tmp_path), tmp_path / "models", FP32)
