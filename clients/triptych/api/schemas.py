"""The requests' JSON. Unknown fields pass, unless ignoring them would give another answer."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt

MAX_CHOICES = 256
MAX_ITEMS = 2048

# A list's first wrong item is reported, and not each of a million.
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Inputs = str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)]
Messages = Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")
    # Fields that we lack, and their values that ask for nothing.
    lacking: ClassVar[dict[str, tuple[Any, ...]]] = {
        "add_special_tokens": (True,),
        "add_generation_prompt": (True,),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "best_of": (1,),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "continue_final_message": (False,),
        "include_stop_str_in_output": (False,),
        "min_p": (0,),
        "mm_processor_kwargs": ({},),
        "prompt_embeds": (),
        "prompt_logprobs": (),
        "return_tokens_as_token_ids": (False,),
        "skip_special_tokens": (True,),
        "structured_outputs": (),
        "use_beam_search": (False,),
        **{f"guided_{kind}": () for kind in ("json", "regex", "choice", "grammar")},
        "truncation_side": ("left",),  # The pooling routes have it as a field.
        "functions": ([],),
        "logit_bias": ({},),
        "max_tokens_per_doc": (0,),
        "max_tokens_per_query": (0,),
        "response_format": ({"type": "text"},),
        "stop_token_ids": ([],),
        "suffix": ("",),
        "tools": ([],),
        "vllm_xargs": ({},),
    }

    model: str | None = Field(None, description="May be left out where there is only one.")
    truncate_prompt_tokens: int | None = None

    def unsupported(self) -> list[str]:
        given = self.model_extra or {}
        return [key for key, idle in self.lacking.items() if given.get(key) not in (None, *idle)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Sampled(BaseModel):
    """These are the model's inputs of the same names."""

    top_p: float | None = None
    top_k: int | None = None
    min_tokens: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    no_repeat_window: int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None


class Generating(Body, Sampled):
    max_tokens: int | None = None
    temperature: float | None = Field(None, description="Default 1. 0 is greedy.")
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    seed: int | None = None
    stop: str | Texts | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class Completion(Generating):
    prompt: Inputs
    echo: bool | None = None
    logprobs: int | None = None


class Chat(Generating):
    lacking = Body.lacking | {
        "add_special_tokens": (False,),  # The template writes them.
        "documents": ([],),
        "echo": (False,),
    }

    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None


class Pooled(Body):
    truncation_side: str | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation")
    )


class Classify(Pooled):
    input: Inputs | None = None
    messages: Messages | None = None


class Embeddings(Classify):
    dimensions: int | None = None
    prompt_name: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"


class Pooling(Embeddings):
    task: str | None = None


class Parts(BaseModel):
    """Text and an image, as in a message."""

    content: list[dict[str, Any]]


class Score(Pooled):
    queries: str | Texts | Parts = Field(
        validation_alias=AliasChoices("queries", "data_1", "text_1")
    )
    documents: str | Texts = Field(
        validation_alias=AliasChoices("documents", "items", "data_2", "text_2")
    )
    score_method: str | None = None


class Document(BaseModel):
    text: str


class Rerank(Pooled):
    query: str | Parts
    documents: str | Annotated[list[str | Document], Field(fail_fast=True)]
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = True
    score_method: str | None = None

    def texts(self) -> list[str]:
        given = [self.documents] if isinstance(self.documents, str) else self.documents
        return [one if isinstance(one, str) else one.text for one in given]
