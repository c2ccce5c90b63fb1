import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from support import tiny
from support.encoders import SEQUENCE, TOKEN, WIDTH, save_encoder
from support.serving import served
from triptych_export.export import ExportOptions, export

TAGS = ["O", "B-X", "=cmd|' /C'!A0", 'say "é"']


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory, tiny_gpt2):
    """A folder of tiny checkpoints, named as they are served."""
    folder = tmp_path_factory.mktemp("poolers")
    save_encoder(folder / "plain")
    save_encoder(folder / "cross", auto_class=SEQUENCE, num_labels=1)
    save_encoder(folder / "tags", auto_class=TOKEN, id2label=dict(enumerate(TAGS)))
    many = {"num_labels": 3, "problem_type": "multi_label_classification"}
    save_encoder(folder / "topics", "distilbert", SEQUENCE, hidden_dim=48, **many)
    tiny.save_gpt2_classifier(folder / "gpt-classes", tiny_gpt2, SEQUENCE, num_labels=3)
    tiny.save_gpt2_classifier(folder / "gpt-cross", tiny_gpt2, SEQUENCE, num_labels=1)
    tiny.save_gpt2_classifier(folder / "gpt-tags", tiny_gpt2, TOKEN, num_labels=4)

    torch.manual_seed(0)
    layers = [
        modules.Transformer(str(folder / "plain"), max_seq_length=40),
        modules.Pooling(WIDTH, "mean", include_prompt=False),
        modules.Dense(WIDTH, 24, use_residual=True),
        modules.Dense(24, 16, bias=False, activation_function=torch.nn.GELU()),
        modules.Normalize(),
    ]
    scoring = modules.Dense(16, 1, activation_function=None, module_output_name="scores")
    CrossEncoder(modules=[*layers[:-1], scoring]).save(
        str(folder / "dense-cross"), create_model_card=False
    )
    prompts = {"query": "find: ", "document": "text about "}
    SentenceTransformer(modules=layers, prompts=prompts, default_prompt_name="document").save(
        str(folder / "dense"), create_model_card=False
    )
    return folder


@pytest.fixture(scope="package")
def poolers(checkpoints, tiny_bridge):
    """Tracing is slow, so one encoder is traced here and the others run on torch."""
    repository = checkpoints / "models"
    for name, options in {
        "cross": {},
        "dense": {"runtime": "torch", "matryoshka": True},
        "dense-cross": {"runtime": "torch", "skip_verify": True},
        "tags": {"runtime": "torch", "settings": {"max_encoder_tokens": 64}},
        "topics": {"runtime": "torch", "logit_bias": 0.25},
        "gpt-classes": {},
        "gpt-tags": {},
    }.items():
        export(str(checkpoints / name), repository, ExportOptions(precision="fp32", **options))
    head = str(checkpoints / "gpt-cross")
    export(str(tiny_bridge), repository, ExportOptions(precision="fp32", head=head))
    with served(repository, max_mixed_prefill_tokens=8, max_batch_tokens=100) as server:
        server.tags = TAGS
        yield server
