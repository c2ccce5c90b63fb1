"""The API's page, in headless Chromium."""

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.browsing import page_of, run
from support.serving import api_for, file_of

RED = Image.new("RGB", (20, 30), "red")


@pytest.fixture
def page(server):
    with api_for(server.url, "secret") as url, page_of(url) as opened:
        yield opened


def test_text_classes_and_scores_are_shown_as_text(page, server):
    page.goto("/")
    page.fill("#key", "secret")
    page.press("#key", "Tab")
    page.select_option("#model", "eyes")
    drop = """bytes => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], "red.png", {type: "image/png"}));
        const event = new DragEvent("drop", {dataTransfer, bubbles: true});
        document.getElementById("drop").dispatchEvent(event);
    }"""
    page.evaluate(drop, list(file_of(RED)))
    expect(page.locator("#previews img")).to_be_visible()
    assert (
        run(page)
        == server.client.generate("eyes", image=RED, max_tokens=1024, fit_max_tokens=True).text
    )

    page.select_option("#model", "words")
    page.fill("#prompt", "hello")
    assert run(page) == server.client.generate("words", "hello").text

    assert "Rank documents" not in page.locator("#task option").all_text_contents()

    page.select_option("#model", "chatty")
    page.select_option("#task", "rank")
    page.fill("#documents", "<b>one</b>\ntwo")
    run(page)
    ranked = [
        one.document for one in server.client.rerank("chatty", "hello", ["<b>one</b>", "two"])
    ]
    assert page.locator(".bar span:first-child").all_text_contents() == ranked

    page.select_option("#model", "classes")
    page.select_option("#task", "classify")
    run(page)
    names = page.locator(".bar span:first-child").all_text_contents()
    assert (names[0], sorted(names)) == (
        server.client.classify("classes", "hello")[0].label,
        sorted(server.labels),
    )
    assert page.locator("#output img").count() == 0

    page.fill("#prompt", "a" * 500)
    run(page)
    expect(page.locator("#error")).to_contain_text("500 tokens")


def test_the_openapi_page_needs_nothing_from_outside(page):
    page.goto("/docs")
    expect(page.get_by_text("/v1/chat/completions")).to_be_visible(timeout=30_000)
