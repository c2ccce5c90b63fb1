"""DeepSeek-OCR-2's prompts: one BOS, then the text, with `<image>` widened to the page's rows."""

from itertools import takewhile

from triptych_backend.inputs.items import NO_SPAN, Item, Picture
from triptych_contract.errors import InvalidRequest


def with_page(item: Item, picture: Picture | None, bos_id: int, placeholder_id: int) -> Item:
    """Only the text after the image can be cut. With no placeholder, the image goes first."""
    places = [at for at, token in enumerate(item.ids) if token == placeholder_id]
    first = sum(1 for _ in takewhile(bos_id.__eq__, item.ids))
    start, stop = (places[0], places[-1] + 1) if places else (first, first)
    if places and not picture:
        raise InvalidRequest(f"{item.name} holds <image>, and the request has no image")
    # Ids may come from transformers' processor, which has already widened it.
    if len(places) > 1 and (item.spans is not None or len(places) != stop - start):
        raise InvalidRequest(f"{item.name} holds <image> more than once; a prompt takes one image")
    count = picture.num_rows if picture else 0
    lead = [bos_id, *item.ids[first:start], *[placeholder_id] * count]
    shift, spans = len(lead) - stop, item.spans
    if spans is not None:
        spans = [NO_SPAN, *spans[first:start], *[NO_SPAN] * count, *spans[stop:]]
    texts = tuple(range(max(t.start, stop) + shift, max(t.stop, stop) + shift) for t in item.texts)
    return Item(item.name, lead + item.ids[stop:], texts, spans, picture=picture, inline=True)


def image_place(ids: list[int], num_rows: int, placeholder_id: int) -> int:
    at = ids.index(placeholder_id) if placeholder_id in ids else 0
    if ids[at : at + num_rows] != [placeholder_id] * num_rows:
        raise InvalidRequest(f"the ids need a placeholder for each of the image's {num_rows} rows")
    return at
