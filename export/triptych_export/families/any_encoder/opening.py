"""Opening a checkpoint in transformers, and finding out by trial what it is."""

import inspect
import re
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import nn

from triptych_backend.engine.encoding import Tokens
from triptych_contract.errors import TriptychError, quote
from triptych_contract.manifest import EncoderSpec, TextSpec
from triptych_export import samples
from triptych_export.checkpoint import Checkpoint
from triptych_export.families.any_encoder import probing
from triptych_export.families.base import UnknownFamily
from triptych_export.poolers.classifier import describe_head, head_task, infer_task
from triptych_export.poolers.pooler import Body
from triptych_export.poolers.sentence_folder import apply_lower_case
from triptych_export.progress import say
from triptych_export.tokenizer import chat_format, open_tokenizer, stated_length
from triptych_models.families.any_encoder import AUTO_CLASSES, AnyEncoder

transformers.utils.logging.disable_progress_bar()

# For a model that states no limit.
_USUAL_CONTEXT = 512


@dataclass(frozen=True)
class TextEncoder:
    checkpoint: Checkpoint
    module: AnyEncoder
    tokenizer: Tokenizer
    spec: EncoderSpec
    language: TextSpec
    body: Body
    probe: probing.Probe
    chat: dict[str, Any] | None  # What `layout.CHAT_FILE` holds.

    def tokens(self, text: str, second: str | None = None) -> Tokens:
        """Cut to fit by the tokenizer itself."""
        most = self.language.context_tokens
        self.tokenizer.enable_truncation(min(most, _USUAL_CONTEXT))
        try:
            encoding = self.tokenizer.encode(text, second)
        finally:
            self.tokenizer.no_truncation()
        return Tokens(encoding.ids, encoding.type_ids)


def open_encoder(checkpoint: Checkpoint, trust_remote_code: bool) -> TextEncoder:
    values = checkpoint.config()
    remote = _needs_remote_code(checkpoint, values, trust_remote_code)
    auto_class = _auto_class(checkpoint, values, head_task(values), remote)
    tokenizer, theirs = open_tokenizer(checkpoint, trust_remote_code)
    apply_lower_case(checkpoint, tokenizer)
    model, missing, unread = _load(checkpoint, auto_class, remote)
    task = None if head_task(values) else infer_task(values, unread)
    if task:
        say(f"It holds a head that its config does not name; taking that for the task {task}")
        auto_class = _auto_class(checkpoint, values, task, remote)
        model, missing, _ = _load(checkpoint, auto_class, remote)

    taken = inspect.signature(model.forward).parameters
    optional = ["attention_mask"]
    if getattr(model.config, "type_vocab_size", None) != 1:
        optional += {"token_type_ids"} & set(theirs.model_input_names)
    inputs = ["input_ids", *(name for name in optional if name in taken)]
    task = AUTO_CLASSES[auto_class]
    encoder_only = not task and _needs_decoder_inputs(model)
    module = AnyEncoder(model, inputs, has_head=bool(task), encoder_only=encoder_only)
    vocab_size = getattr(model.config, "vocab_size", None) or tokenizer.get_vocab_size()
    pad_ids = (getattr(model.config, "pad_token_id", None), theirs.pad_token_id, 0)
    pad_id = next(one for one in pad_ids if type(one) is int and 0 <= one < vocab_size)
    stated = stated_length(theirs)
    context = _positions(model) or stated or _USUAL_CONTEXT

    say("Trying the model on sample text")
    spec = EncoderSpec(
        inputs=inputs,
        pad_id=pad_id,
        auto_class=auto_class,
        remote_code=remote,
        encoder_only=encoder_only,
    )
    probe = probing.Probe(
        module, tokenizer, samples.prose(), vocab_size=vocab_size, context=context
    )
    try:
        _refuse_missing(checkpoint, missing, probe, spec)
        item = probe.item(9)
        hidden, *logits = probe.run([item], spec)[0]
        spec = probe.batching_rules(replace(spec, has_states=len(hidden) == len(item.ids)))
        pooling = "last" if model.config.is_encoder_decoder and task else probe.usual_pooling(spec)
    except TriptychError:
        raise
    except Exception as error:  # Whatever the model's own code raises.
        raise TriptychError(f"{checkpoint.source} does not run on text alone: {error!r}") from error
    head = describe_head(checkpoint, task, logits[0].shape[-1]) if task else None
    language = TextSpec(vocab_size=vocab_size, context_tokens=context, width=hidden.shape[-1])
    body = Body(width=language.width, pooling=pooling, head=head, max_tokens=stated)
    return TextEncoder(
        checkpoint=checkpoint,
        module=module,
        tokenizer=tokenizer,
        spec=spec,
        language=language,
        body=body,
        probe=probe,
        chat=chat_format(theirs),
    )


def _needs_remote_code(checkpoint: Checkpoint, values: dict[str, Any], trusted: bool) -> bool:
    """A type that transformers knows may also name code of its own, and is then not the same."""
    if not any(name.startswith("AutoModel") for name in values.get("auto_map") or ()):
        return False
    if not trusted:
        raise TriptychError(
            f"{checkpoint.source} brings Python code of its own, which would run with your rights; "
            "read it, then use `triptych export` or `verify` with --trust-remote-code"
        )
    checkpoint.fetch(["*.py"])
    return True


def _auto_class(
    checkpoint: Checkpoint, values: dict[str, Any], task: str | None, remote: bool
) -> str:
    """Decided from the config alone, so that a checkpoint is refused before it is downloaded."""
    kind = values.get("model_type")
    name = next(name for name, its_task in AUTO_CLASSES.items() if its_task == task)
    if remote:
        return name
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise UnknownFamily(f"{checkpoint.source} has model_type {quote(kind)}, which is unknown")
    config = transformers.CONFIG_MAPPING[kind]
    if not task and config in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        name = "AutoModelForTextEncoding"  # The same, except that T5 comes without its decoder.
    found = getattr(transformers, name)._model_mapping.get(config, None)
    found = found[0] if isinstance(found, tuple) else found
    if getattr(found, "main_input_name", None) != "input_ids" or "vision_config" in values:
        raise UnknownFamily(
            f"{checkpoint.source} has model_type {quote(kind)}, which is not a model of text alone"
        )
    return name


def _load(
    checkpoint: Checkpoint, auto_class: str, remote: bool
) -> tuple[Any, dict[str, Any], list[str]]:
    """The model, its parameters that the checkpoint lacks, and the keys that it left unread."""
    checkpoint.with_weights()
    say(f"Loading {checkpoint.source} in transformers")
    try:
        with checkpoint.for_transformers() as folder:
            model, report = getattr(transformers, auto_class).from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=remote, output_loading_info=True
            )
    except Exception as error:  # transformers has no one base class for its failures.
        raise TriptychError(f"transformers cannot load {checkpoint.source}: {error}") from error
    # These say how to call the model, not what it computes.
    model.config.update({"return_dict": True, "use_cache": False, "output_hidden_states": False})
    model.config.output_attentions = False
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise TriptychError(f"weight {name} of {checkpoint.source} holds NaN or infinity")
    missing = {n: p for n, p in model.named_parameters() if n in report["missing_keys"]}
    return model, missing, list(report["unexpected_keys"])


def _needs_decoder_inputs(model: Any) -> bool:
    """BART makes its own. Of the others, sentence-transformers too uses the encoder alone."""
    if not model.config.is_encoder_decoder:
        return False
    try:
        with torch.no_grad():
            model(input_ids=torch.arange(3, 9)[None])
    except (ValueError, TypeError, AttributeError):
        return True
    return False


def _refuse_missing(
    checkpoint: Checkpoint, missing: dict[str, Any], probe: probing.Probe, spec: EncoderSpec
) -> None:
    """transformers fills in a missing weight at random. That is harmless only if it is unused."""
    for parameter in missing.values():
        parameter.data.fill_(torch.nan)
    try:
        finite = all(output.isfinite().all() for output in probe.run([probe.item(9)], spec)[0])
    finally:
        for parameter in missing.values():
            parameter.data.zero_()
    if not finite:
        names = ", ".join(sorted(missing)[:6])
        fault = f"is missing weights that it needs, among {names}" if missing else "gives NaN"
        raise TriptychError(f"{checkpoint.source} {fault}")


def _positions(model: Any) -> int | None:
    """RoBERTa and its kin count positions from after the padding's."""
    for name, table in model.named_modules():
        if re.search("position", name) and isinstance(table, nn.Embedding) and table.padding_idx:
            return table.num_embeddings - table.padding_idx - 1
    most = getattr(model.config, "max_position_embeddings", None)
    return most if type(most) is int and most > 0 else None
