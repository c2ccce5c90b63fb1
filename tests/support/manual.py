"""The manual's blocks that call a running `starter`, as commands that are pointed at ours."""

import re
import shlex

from triptych_export.samples import drawings

PAGES = (
    "README.md",
    "docs/captioning.md",
    "docs/search.md",
    "docs/api.md",
    "docs/clients.md",
    "docs/openai.md",
)
# The guides call published models, and `starter` stands in for them.
STAND_INS = {
    "triptych search ": "triptych search --method cosine ",
    "SmolVLM-256M-Instruct": "starter",
    "siglip-base-patch16-224": "starter",
    "ms-marco-MiniLM-L6-v2": "starter",
    "all-MiniLM-L6-v2": "starter",
}
EXAMPLE = re.compile(
    r"^```python\n(?P<python>(?s:.*?))```"
    r"|^(?P<curl>curl .*)"
    r"|^triptych (?P<triptych>(?:generate|embed|search|score|rerank|models)\b.*)",
    re.M,
)


def read_pages(root):
    return "".join((root / page).read_text() for page in PAGES)


def examples(pages, programs, ports, api_url):
    """In the pages' order, since one may read a file that an earlier one wrote."""
    pages = pages.replace("localhost:8000", ports.url(ports.http))
    pages = pages.replace("localhost:8001", ports.url(ports.grpc))
    pages = pages.replace("http://localhost:9000", api_url)
    for published, stand_in in STAND_INS.items():
        pages = pages.replace(published, stand_in)
    for found in EXAMPLE.finditer(pages):
        if found["python"]:
            yield programs / "python", "-c", found["python"]
        elif found["curl"]:
            yield *shlex.split(found["curl"]), "--fail", "--silent", "--noproxy", "*"
        else:
            arguments = shlex.split(found["triptych"], comments=True)
            yield programs / "triptych", *arguments, "--url", ports.url(ports.grpc)


def prepare(folder):
    """The files that they name."""
    (folder / "photos").mkdir()
    for name in ("dog.jpg", "elephant.jpg"):
        drawings.stop_sign().save(folder / name)
    drawings.stop_sign().save(folder / "photos/sign.jpg")
    drawings.sunflower().save(folder / "photos/flower.png")
    (folder / "reviews.csv").write_text("id,review\n1,Good.\n2,Bad.\n")
    (folder / "banking77_test.csv").write_text("text,category\nA lost card,lost\nA fee,fees\n")
