import json
import shlex
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from support.tiny import COLOURS
from triptych import Client
from triptych.cli import app


@pytest.fixture
def call(server, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def invoke(command, **options):
        return CliRunner().invoke(app, [*shlex.split(command), f"--url={server.url}"], **options)

    return invoke


@pytest.fixture
def search(call):
    def hits(arguments):
        done = call(f"search {arguments} --json")
        assert done.exit_code == 0, done.exception
        return [json.loads(line) for line in done.stdout.splitlines()]

    return hits


@pytest.fixture
def photos(call):
    folder = Path("photos")
    folder.mkdir()
    for colour in COLOURS:
        Image.new("RGB", (9, 9), colour).save(folder / f"{colour}.bmp")
    return folder


@pytest.fixture
def sent(monkeypatch):
    """The texts and the pictures' names that reach the server."""
    items = []
    encode = Client.encode

    def recording(self, model, texts=None, *, image=None, **options):
        if isinstance(texts or image, list):
            items.extend(texts or [path.name for path in image])
        return encode(self, model, texts, image=image, **options)

    monkeypatch.setattr(Client, "encode", recording)
    return items
