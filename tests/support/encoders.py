"""Small random encoders, and what transformers answers for one text at a time."""

import string

import torch
import transformers

from support.tiny import redraw

SEQUENCE, TOKEN = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
WIDTH, CONTEXT = 32, 80
SPECIALS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
TEXTS = [
    "a",
    "Hi there.",
    "the quick brown fox",
    "one [SEP] two",
    "jumps over the lazy dog, twice over",
]


def letter_tokenizer(segments=True):
    letters = [*string.ascii_lowercase, *string.digits, *".,:?"]
    tokens = [*SPECIALS, *letters, *(f"##{letter}" for letter in letters)]
    names = ["input_ids", *["token_type_ids"] * segments, "attention_mask"]
    vocab = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(
        vocab=vocab, model_max_length=CONTEXT, model_input_names=names
    )


def save_encoder(folder, kind="bert", auto_class="AutoModel", **changes):
    tokenizer = letter_tokenizer(segments=kind in ("bert", "albert", "electra"))
    sizes = {
        "hidden_size": WIDTH,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 48,
        "max_position_embeddings": CONTEXT,
        "vocab_size": len(tokenizer),
        "pad_token_id": 1,
    }
    options = {key: value for key, value in (sizes | changes).items() if value != "unset"}
    config = transformers.AutoConfig.for_model(kind, **options)
    redraw(getattr(transformers, auto_class).from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Reference:
    def __init__(self, source, auto_class="AutoModel", **options):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
        load = getattr(transformers, auto_class).from_pretrained
        self.model = load(source, dtype=torch.float32, **options).eval()

    def inputs(self, text, second=None, **options):
        return self.tokenizer(text, second, return_tensors="pt", **options)

    @torch.no_grad()
    def hidden(self, text, **options):
        return self.model.base_model(**self.inputs(text, **options))[0][0].numpy()

    @torch.no_grad()
    def logits(self, text, second=None, **options):
        return self.model(**self.inputs(text, second, **options)).logits[0]
