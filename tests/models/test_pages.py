"""DeepSeek-OCR-2 through the server at fp32, against transformers."""

import json

import numpy as np
import pypdfium2
import pytest
from PIL import Image

from support import deepseek
from support.deepseek import BOS, IMAGE, PAGES, PROMPTS, TD, answer_of
from support.serving import run_cli, together
from triptych import InvalidRequest
from triptych.ocr import PROMPT, as_markdown

pytestmark = pytest.mark.slow


def test_pages_with_any_number_of_tiles_give_the_references_rows_and_text(server, pages_read):
    deepseek.check_pages(server.client, "ocr", pages_read)
    assert len({tuple(answer[1]) for _, answer in pages_read}) == len(PAGES)


def test_the_page_changes_the_answer(server):
    answers = [server.client.generate("ocr", "a", image=page, max_tokens=8) for page in PAGES]
    assert len({tuple(one.token_ids) for one in answers}) > 1


def test_concurrent_pages_share_batches_and_each_gets_its_own_rows(server, reader):
    def batches():
        server.settled("triptych_unfinished_requests", "ocr_encode")
        return server.metric("triptych_page_batches_total", "ocr_vision_encoder")

    def rows(page):
        return server.client.encode("ocr", image=page, task="image_embeds").output

    pages, before = [PAGES[2].rotate(angle) for angle in range(1, 7)], batches()
    found = together(rows, pages)
    assert batches() - before < 2 * len(pages)
    assert np.abs(found[-1] - reader.rows(pages[-1])).max() <= 1e-4


def test_stored_rows_and_the_processors_ids_stand_for_the_page_and_its_prompt(
    server, reader, pages_read
):
    client, (rows, expected) = server.client, pages_read[1]
    ids = reader.inputs(PROMPTS[1], PAGES[1])["input_ids"][0].tolist()
    narrow = [token for at, token in enumerate(ids) if not token == ids[at - 1] == IMAGE]
    for prompt in (PROMPTS[1], ids, narrow[1:], [BOS, *narrow]):
        assert (
            answer_of([client.generate("ocr", prompt, image_embeds=rows, max_tokens=12)])
            == expected
        )
    scored = client.generate(
        "ocr", "<bos><bos>a", image=PAGES[0], max_tokens=0, prompt_logprobs=True
    )
    assert scored.prompt_token_ids[:-1] == [BOS, *[IMAGE] * 257]


def test_the_whole_ensemble_pools_a_page_among_its_text(server, reader):
    found = server.client.encode(
        "ocr", PROMPTS[:2], image=PAGES[::2], task="token_embed", normalize=False
    )
    expected = [reader.hidden(*case) for case in zip(PROMPTS[:2], PAGES[::2], strict=True)]
    assert found.row_counts == found.num_input_tokens == list(map(len, expected))
    assert np.abs(found.output - np.concatenate(expected)).max() <= 1e-4
    assert found.offsets[-1].tolist() == [len(PROMPTS[1]) - 1, len(PROMPTS[1])]


def test_text_alone_beams_and_truncation_keep_the_sequence_whole(server, reader):
    client = server.client
    assert answer_of(client.stream("ocr", "hi", max_tokens=12)) == reader.generate("hi")
    searched = client.stream("ocr", PROMPTS[1], image=PAGES[0], max_tokens=12, num_beams=3)
    assert answer_of(searched) == reader.generate(PROMPTS[1], PAGES[0], num_beams=3)
    cut = client.stream("ocr", "a<image>bcdef", image=PAGES[0], max_tokens=12, truncate=4)
    assert answer_of(cut) == reader.generate("a<image>ef", PAGES[0])


def test_table_tags_are_written_and_spared_by_the_windowed_rule(server):
    def sampled(seed, **rule):
        options = {"temperature": 30, "seed": seed, "max_tokens": 200, "ignore_eos": True}
        return server.client.generate("ocr", "a", no_repeat_ngram_size=1, **options, **rule)

    windowed = together(lambda seed: sampled(seed, no_repeat_window=500), range(16))
    repeated = {t for one in windowed for t in one.token_ids if one.token_ids.count(t) > 1}
    assert repeated == {TD, TD + 1}
    assert [one.text.count("</td>") for one in windowed] == [
        one.token_ids.count(TD + 1) for one in windowed
    ]
    assert {len(set(one.token_ids)) for one in together(sampled, range(16))} == {200}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "<image><image>", "image": PAGES[0]}, "more than once"),
        ({"prompt": [IMAGE, 5, IMAGE], "image": PAGES[0]}, "more than once"),
        ({"prompt": "a <image>"}, "the request has no image"),
        ({"pixel_values": np.zeros((3, 128, 128))}, "a page has tiles too"),
        ({"image": PAGES[1], "max_tokens": 200}, r"the prompt \(1122 tokens\) plus max_tokens"),
        ({"image": b"\0junk"}, "image is not a readable"),
    ],
)
def test_bad_requests_are_refused_by_name(server, options, message):
    with pytest.raises(InvalidRequest, match=message):
        server.client.generate("ocr", **options)


def test_an_answer_can_take_whatever_room_its_page_leaves(server):
    options = {"max_tokens": 9000, "fit_max_tokens": True, "ignore_eos": True}
    answer = server.client.generate("ocr", image=PAGES[1], **options)
    assert (answer.num_input_tokens, answer.num_output_tokens) == (1122, 1280 - 1122)


def test_the_command_writes_pages_in_order_and_keeps_them_when_others_fail(server, tmp_path):
    names = ["two.pdf", "bad.png", "absent.pdf", "scan.tiff", "cut.pdf", "last.png"]
    pdf, bad, _, tiff, cut, last = files = [tmp_path / name for name in names]
    # Copies, since Pillow leaves one save's options on the images for the next.
    PAGES[2].copy().save(pdf, save_all=True, append_images=[PAGES[0].copy()], resolution=144)
    PAGES[0].copy().save(tiff, save_all=True, append_images=[PAGES[2].copy()])
    PAGES[3].save(last)
    bad.write_bytes(b"\0junk")
    cut.write_bytes(pdf.read_bytes()[:100])
    with pypdfium2.PdfDocument(pdf) as document:
        drawn = [page.render(2).to_pil() for page in document]
    command = "ocr", f"--url={server.ports.url(server.ports.grpc)}", "--max-tokens=10", *files

    lines = list(map(json.loads, run_cli(*command, "--json").stdout.splitlines()))
    done = run_cli(*command, "--out", tmp_path / "all.md")

    expected = [
        server.client.generate("ocr", PROMPT, image=page, max_tokens=10).text
        for page in (*drawn, PAGES[0], PAGES[2], PAGES[3])
    ]
    assert [line["text"] for line in lines if "error" not in line] == expected
    assert [line["page"] for line in lines] == [1, 2, 1, 1, 1, 2, 1, 1]
    first, second, *rest = map(as_markdown, expected)
    gone = [f"<!-- Not read: {file} -->" for file in (bad, files[2], cut)]
    parts = [first, second, *gone[:2], *rest[:2], gone[2], rest[2]]
    assert (tmp_path / "all.md").read_bytes().decode() == "\n\n".join(parts) + "\n"
    assert done.returncode == 1
    for words in ("bad.png: image is not", "absent.pdf: No such file", "3 of 8 pages failed"):
        assert words in done.stderr
    assert "one that reads pages: ocr" in run_cli(*command, "--model=opt").stderr


def test_regions_are_left_out_of_the_markdown():
    region = "<|ref|>title<|/ref|><|det|>[[330, 198, 559, 230]]<|/det|>\n"
    text = f"{region}# R\n\n{region}\n<td>a < b</td>\n\n{region[:33]}"
    assert as_markdown(text) == "# R\n\n<td>a < b</td>"


def test_a_page_one_pixel_high_is_read(server):
    found = server.client.encode("ocr", image=Image.new("RGB", (900, 1)), task="image_embeds")
    assert found.row_counts == [257 + 6 * 144]
