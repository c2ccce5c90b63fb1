"""SigLIP's tokenizer, which transformers has only on SentencePiece, in the tokenizers library.

The published tokenizer.json is not used: it keeps `/`, `<` and `>`, which transformers drops.
"""

import string
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from triptych_contract.errors import TriptychError
from triptych_export.checkpoint import Checkpoint
from triptych_export.tokenizer import open_tokenizer


def open_siglip_tokenizer(checkpoint: Checkpoint) -> tuple[Tokenizer, int]:
    """Also gives the id that texts are padded with. SigLIP 2's tokenizer needs no converting."""
    tokenizer, theirs = open_tokenizer(checkpoint, convert=_converted)
    if theirs.pad_token_id is None:
        raise TriptychError(f"the tokenizer of {checkpoint.source} has no pad_token")
    return tokenizer, theirs.pad_token_id


def _converted(theirs: Any) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2

    # Protobuf makes the module's classes as it is imported.
    messages: Any = sentencepiece_model_pb2
    stored = messages.ModelProto.FromString(theirs.sp_model.serialized_model_proto())
    pieces = [(one.piece, one.score) for one in stored.pieces]
    trained = stored.trainer_spec
    tokenizer = Tokenizer(models.Unigram(pieces, trained.unk_id, trained.byte_fallback))
    punctuation = "".join(f"\\{mark}" for mark in string.punctuation)
    steps: list[Any] = [normalizers.Lowercase()] if theirs.do_lower_case else []
    steps.append(normalizers.Replace(Regex(f"[{punctuation}]"), ""))
    if stored.normalizer_spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(stored.normalizer_spec.precompiled_charsmap))
    steps += [normalizers.Replace(Regex(r"[\s\u2581]+"), " "), normalizers.Strip()]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(list(theirs.added_tokens_decoder.values()))
    end = theirs.eos_token
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", pair=f"$A {end} $B {end}", special_tokens=[(end, theirs.eos_token_id)]
    )
    return tokenizer
