"""Tiny random checkpoints of the published kinds, and transformers' own way of using them."""

import string

import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from support.encoders import letter_tokenizer
from support.oracle import error, unit
from support.serving import together
from support.tiny import redraw
from triptych_export.samples import drawings

QUERIES, WIDTH, CONTEXT = 4, 40, 160
LINE_FEED = 4 + sorted(ByteLevel.alphabet()).index("\u010a")
TEXTS = [("the quick brown fox? " * 6)[n : 2 * n + 1].strip() for n in (0, 4, 10, 16, 31, 58)]
PICTURES = [draw() for draw in drawings.JUDGED[:3]]
SEARCHES = [
    {},
    {"num_beams": 2},
    {"num_beams": 5},
    {"num_beams": 3, "length_penalty": -1.0},
    {"num_beams": 4, "length_penalty": 2.0},
]


def _opt():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet())]
    specials = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocab, merges=[], add_bos_token=True, **specials)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "ffn_dim": 56}
    config = transformers.OPTConfig(
        vocab_size=272, max_position_embeddings=CONTEXT, eos_token_id=LINE_FEED, **sizes
    )
    return tokenizer, config


def _t5(**changes):
    letters = [*string.ascii_lowercase, *".,:?"]
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *letters, *(f"\u2581{one}" for one in letters)]
    tokenizer = transformers.T5Tokenizer(vocab=[(one, -1.0) for one in pieces], extra_ids=0)
    options = {
        "vocab_size": 66,
        "n_positions": CONTEXT // 2,
        "d_model": WIDTH,
        "d_kv": 12,
        "num_heads": 3,
        "d_ff": 56,
        "num_layers": 3,
        "num_decoder_layers": 2,
        "relative_attention_num_buckets": 8,
        "relative_attention_max_distance": 20,
        "decoder_start_token_id": 0,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
    }
    return tokenizer, transformers.T5Config(**options | changes)


def _redrawn(model, untied):
    """The end token is made likely enough that some answers and beams end early."""
    language = getattr(model, "language_model", model)
    if untied:
        language.lm_head.weight = torch.nn.Parameter(language.lm_head.weight.clone())
    redraw(model)
    with torch.no_grad():
        language.lm_head.weight[language.config.eos_token_id] *= 2
        for name, parameter in model.named_parameters():
            if "relative_attention_bias" in name or name.startswith("language_projection"):
                parameter *= 5
            if name.endswith("Attention.q.weight"):  # T5's attention has no scale of its own.
                parameter /= 3
    return model


def save_opt(folder):
    tokenizer, config = _opt()
    _redrawn(transformers.OPTForCausalLM(config), False).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_t5(folder, flan=True):
    original = {"feed_forward_proj": "relu", "tie_word_embeddings": True}
    tokenizer, config = _t5(**{} if flan else original)
    _redrawn(transformers.T5ForConditionalGeneration(config), flan).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _config(side, qformer=(), **others):
    sizes = {"num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    return transformers.Blip2Config(
        vision_config={"image_size": side, "patch_size": 14, "hidden_size": 32, **sizes},
        qformer_config={"hidden_size": 24, **sizes, **dict(qformer)},
        num_query_tokens=QUERIES,
        **others,
    )


def _processor(tokenizer, side):
    images = transformers.BlipImageProcessorPil(size={"height": side, "width": side})
    return transformers.Blip2Processor(images, tokenizer, num_query_tokens=QUERIES)


def save_blip2(folder, kind, side=28):
    tokenizer, text = _opt() if kind == "opt" else _t5(dense_act_fn="gelu")
    processor = _processor(tokenizer, side)
    placeholder = tokenizer.convert_tokens_to_ids("<image>")
    config = _config(side, text_config=text, image_token_index=placeholder)
    model = _redrawn(transformers.Blip2ForConditionalGeneration(config), kind == "t5")
    model.save_pretrained(folder, max_shard_size="100KB")
    processor.save_pretrained(folder)
    return folder


def save_matching(folder):
    tokenizer = letter_tokenizer(segments=False)
    qformer = {"use_qformer_text_input": True, "max_position_embeddings": 80}
    config = _config(28, qformer | {"vocab_size": len(tokenizer)}, image_text_hidden_size=16)
    redraw(transformers.Blip2ForImageTextRetrieval(config), 0.3).save_pretrained(folder)
    _processor(tokenizer, 28).save_pretrained(folder)
    return folder


class Published:
    """`from_pretrained`, the checkpoint's processor and `generate`, as a model card has them."""

    def __init__(self, source):
        config = transformers.AutoConfig.from_pretrained(source)
        load = getattr(transformers, config.architectures[0]).from_pretrained
        self.model = load(source, dtype=torch.float32).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.language = getattr(self.model, "language_model", self.model)
        if config.model_type == "blip-2":
            self.processor = transformers.Blip2Processor.from_pretrained(source)

    def inputs(self, text, image):
        if image is None:
            return self.language, self.tokenizer(text, return_tensors="pt")
        return self.model, self.processor(image, text or "", return_tensors="pt")

    @torch.no_grad()
    def generate(self, text=None, image=None, max_tokens=12, min_tokens=None, **options):
        model, inputs = self.inputs(text, image)
        limits = {"max_new_tokens": max_tokens, "min_new_tokens": min_tokens}
        (ids,) = model.generate(**inputs, **limits, **options).tolist()
        new = ids[1 if self.language.config.is_encoder_decoder else inputs["input_ids"].shape[1] :]
        ends = new[-1] == self.language.config.eos_token_id
        return self.tokenizer.decode(new[: -1 if ends else None], skip_special_tokens=True), new

    @torch.no_grad()
    def forward(self, text=None, image=None):
        """The prompt's hidden states, and the first new token's log-probabilities."""
        model, inputs = self.inputs(text, image)
        if with_source := self.language.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.tensor([[0]])
        output = model(**inputs, output_hidden_states=True)
        output = output if image is None else output.language_model_outputs
        hidden = output.encoder_last_hidden_state if with_source else output.hidden_states[-1]
        return hidden[0].numpy(), output.logits[0, -1].log_softmax(-1).numpy()


def check_generation(client, name, reference):
    """For fp32. Greedy requests and searches, of all lengths, share their steps."""
    prompts = [(text, None) for text in TEXTS]
    if reference.model is not reference.language:
        prompts[:3] = zip([None, "a b", TEXTS[3]], PICTURES, strict=True)
    cases = [(*prompt, options) for options in SEARCHES for prompt in prompts]

    def ask(case):
        pieces = list(client.stream(name, case[0], image=case[1], max_tokens=12, **case[2]))
        return "".join(p.text for p in pieces), [token for p in pieces for token in p.token_ids]

    expected = [reference.generate(text, image, **options) for text, image, options in cases]
    assert together(ask, cases) == expected
    assert expected[: len(prompts)] != expected[2 * len(prompts) : 3 * len(prompts)]


@torch.no_grad()
def match_by_the_steps(reference, image, text):
    """Image vectors, text vector and matching probability, from the model's parts.

    transformers' own forward pass has been reported wrong, so the tests rely on neither alone.
    """
    model, ids = reference.model, reference.tokenizer(text, return_tensors="pt")["input_ids"]
    pixels = reference.processor.image_processor(image, return_tensors="pt")["pixel_values"]
    seen = {"encoder_hidden_states": model.vision_model(pixels).last_hidden_state}
    table = model.embeddings
    words = table.word_embeddings(ids) + table.position_embeddings.weight[: ids.shape[1]]
    alone = model.qformer(model.query_tokens, **seen)[0][0]
    read = model.qformer(words, query_length=0)[0][0, 0]
    both = model.qformer(torch.cat([model.query_tokens, words], 1), query_length=QUERIES, **seen)[0]
    return (
        unit(model.vision_projection(alone).numpy()),
        unit(model.text_projection(read).numpy()),
        float(model.itm_head(both[0, :QUERIES]).mean(0).softmax(0)[1]),
    )


def check_matching(client, name, reference, limit=1e-4):
    steps = [[match_by_the_steps(reference, one, text) for text in TEXTS] for one in PICTURES]
    queries = client.encode(name, image=PICTURES, task="token_embed").per_item()
    assert error(np.stack(queries), np.stack([row[0][0] for row in steps])) <= limit
    assert error(client.embed(name, TEXTS), np.stack([one[1] for one in steps[0]])) <= limit
    for method, wanted in (
        ("cross", lambda one: one[2]),
        ("cosine", lambda one: max(one[0] @ one[1])),
    ):
        expected = np.array([[wanted(one) for one in row] for row in steps])
        found = [
            client.score(name, None, TEXTS, image=one, score_method=method) for one in PICTURES
        ]
        paired = client.score(name, None, TEXTS[:3], image=PICTURES, score_method=method)
        assert np.abs(np.stack(found) - expected).max() <= limit
        assert np.abs(paired - expected.diagonal()).max() <= limit
        assert min(np.ptp(expected, axis=0).max(), np.ptp(expected, axis=1).max()) > 0.01
