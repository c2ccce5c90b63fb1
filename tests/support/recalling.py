"""A GPT-2 with no near tie anywhere: after each position, it repeats one earlier token.

Which one is a fixed, random choice for each position, so its text is known in advance and depends
on the whole of the cache.
"""

import numpy as np
import torch
import transformers

from support.tiny import byte_tokenizer

CONTEXT = 2048
_TOKEN_BITS, _POSITION_BITS = 9, 11
_EARLIER = np.random.default_rng(0).integers(0, np.arange(1, CONTEXT + 1))


def text_after(prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(ids[_EARLIER[len(ids) - 1]])
    return ids[len(prompt) :]


def _signs(numbers, bits):
    return (torch.as_tensor(numbers)[:, None] >> torch.arange(bits) & 1) * 2.0 - 1


@torch.no_grad()
def save(folder):
    """The stream has a token, a position, the position to look at and what was found there.

    Each is in signs, and the second half is the first negated, so that norms only scale it.
    """
    sizes = [_TOKEN_BITS, _POSITION_BITS, _POSITION_BITS, _TOKEN_BITS]
    half, tokenizer = sum(sizes), byte_tokenizer()
    token, own, wanted, found = torch.arange(half).split(sizes)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=CONTEXT,
        n_embd=2 * half,
        n_layer=1,
        n_head=1,
        n_inner=8,
        bos_token_id=256,
        eos_token_id=256,
        tie_word_embeddings=False,
    )
    model = transformers.GPT2LMHeadModel(config)
    for name, parameter in model.named_parameters():
        parameter.fill_(float(".ln_" in name and name.endswith("weight")))
    body, codes = model.transformer, _signs(range(len(tokenizer)), _TOKEN_BITS)
    for table, channels, values in (
        (body.wte, token, codes),
        (body.wpe, own, _signs(range(CONTEXT), _POSITION_BITS)),
        (body.wpe, wanted, _signs(_EARLIER, _POSITION_BITS)),
    ):
        table.weight[:, channels], table.weight[:, half + channels] = values, -values
    attention = body.h[0].attn
    for part, (channels, scale) in enumerate(((wanted, 100), (own, 1), (token, 1))):
        attention.c_attn.weight[channels, part * 2 * half + torch.arange(len(channels))] = scale
    attention.c_proj.weight[token, found], attention.c_proj.weight[token, half + found] = 1, -1
    model.lm_head.weight[:, found] = 5 * codes
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
