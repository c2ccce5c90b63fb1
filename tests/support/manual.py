"""The manual's blocks that call a running `starter`, as commands that are pointed at ours."""

import re
import shlex

from triptych_export.samples import drawings

PAGES = ("README.md", "docs/api.md", "docs/clients.md", "docs/openai.md")


def read_pages(root):
    return "".join((root / page).read_text() for page in PAGES)


def examples(pages, programs, ports, api_url):
    pages = pages.replace("localhost:8000", ports.url(ports.http))
    pages = pages.replace("localhost:8001", ports.url(ports.grpc))
    pages = pages.replace("http://localhost:9000", api_url)
    for code in re.findall(r"```python\n(.*?)```", pages, re.S):
        yield programs / "python", "-c", code
    for line in re.findall(r"^curl .*", pages, re.M):
        yield *shlex.split(line), "--fail", "--silent", "--noproxy", "*"
    for line in re.findall(r"^triptych ((?:generate|embed|score|rerank|models)\b.*)", pages, re.M):
        yield (
            programs / "triptych",
            *shlex.split(line, comments=True),
            "--url",
            ports.url(ports.grpc),
        )


def prepare(folder):
    """The files that they name."""
    (folder / "photos").mkdir()
    drawings.stop_sign().save(folder / "dog.jpg")
    drawings.stop_sign().save(folder / "photos/sign.jpg")
    drawings.sunflower().save(folder / "photos/flower.png")
    (folder / "reviews.csv").write_text("id,review\n1,Good.\n2,Bad.\n")
