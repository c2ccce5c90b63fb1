"""Holding a family of decoders to transformers, on prompts far longer than a sliding window."""

import torch
import transformers

from support.stepping import Bench
from support.tiny import byte_tokenizer, redraw
from triptych_export import samples
from triptych_export.export import ExportOptions, export

WINDOW = 6
NEW_TOKENS = 12
PROMPTS = [samples.prose()[100 * n :][:length] for n, length in enumerate((90, 3, 7, 41))]
_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 160,
}


def save_decoder(folder, model_type, tokenizer=None, **changes):
    tokenizer = tokenizer or byte_tokenizer()
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    options = _SIZES | ids | {"vocab_size": len(tokenizer)} | changes
    config = transformers.AutoConfig.for_model(model_type, **options)
    redraw(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def export_past_the_gate(checkpoint, repository, runtime, precision="fp32", **settings):
    options = ExportOptions(
        runtime=runtime, precision=precision, settings=settings, random_weights=precision != "fp32"
    )
    manifest = export(str(checkpoint), repository, options)
    assert manifest.generates
    assert len(manifest.fidelity) > 1
    assert all(one.passed for one in manifest.fidelity)
    return repository


class Reference:
    def __init__(self, checkpoint):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)

    def generate(self, ids, count=NEW_TOKENS, **options):
        """It goes on past an end token."""
        prompt = torch.tensor([ids])
        output = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            **options,
        )
        return output[0, len(ids) :].tolist()


def check_engine(checkpoint, repository, **settings):
    """Prompts in chunks, unequal lengths in one batch, drafts, a cached prefix and beams."""
    reference = Reference(checkpoint)
    bench = Bench(
        repository, max_batch_sequences=8, max_batch_tokens=25, draft_tokens=3, **settings
    )
    prompts = [reference.tokenizer.encode(text) for text in PROMPTS]
    prompts.append(list(range(257))[::2])  # Half of all tokens recur here, which makes for drafts.
    answers = [bench.generate(ids, NEW_TOKENS) for ids in prompts]
    search = bench.generate(prompts[3], NEW_TOKENS, num_beams=3)
    bench.drain()
    prompts.append([*prompts[0][:50], 5, 6, 7])
    answers.append(bench.generate(prompts[-1], NEW_TOKENS))
    bench.drain()

    assert [one.ids for one in answers] == list(map(reference.generate, prompts))
    assert search.ids == reference.generate(prompts[3], num_beams=3)
    assert answers[-1].sample(0).num_cached_tokens == 48
    assert bench.engine.counters.drafted_tokens > 0
    return bench
