"""The Python client and the commands built on it."""

import json

import numpy as np
import pytest
from PIL import Image

from support.serving import (
    run_cli,
)
from triptych import Client, InvalidRequest, TriptychError
from triptych.servers.ports import Ports


def test_generate_and_embed_commands(small, tmp_path):
    url = ("--url", small.ports.url(small.ports.grpc))
    Image.new("RGB", (9, 9), "red").save(tmp_path / "red.png")
    (tmp_path / "lines.txt").write_bytes("één\r\n\r\ntwo\r\n".encode("utf-16"))
    caption = small.client.generate("eyes", image=tmp_path / "red.png", max_tokens=1).text

    printed = run_cli(
        "generate", "--model=eyes", *url, "--image", tmp_path / "red.png", "--max-tokens=1"
    )
    as_json = run_cli("generate", "--model=words", *url, "--json", "--max-tokens=5", "hello")
    vectors = run_cli("embed", "--model=words", *url, "--json", "--input", tmp_path / "lines.txt")
    refused = run_cli("embed", "--model=nobody", *url, "text")

    assert printed.stdout == caption + "\n"
    expected = small.client.generate("words", "hello", max_tokens=5)
    assert json.loads(as_json.stdout)["token_ids"] == expected.token_ids
    rows = [json.loads(line)["embedding"] for line in vectors.stdout.splitlines()]
    np.testing.assert_allclose(rows, small.client.embed("words", ["één", "two"]), atol=1e-6)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "nobody" in refused.stderr


def test_the_client_says_when_no_server_is_there():
    ports = Ports.free()
    with Client(ports.url(ports.grpc)) as client, pytest.raises(TriptychError, match="no server"):
        client.generate("words", "a")
    with pytest.raises(TriptychError, match="closed"):
        client.embed("words", "a")


def test_an_unknown_model_is_the_callers_mistake(small):
    with pytest.raises(InvalidRequest, match="nobody"):
        small.client.generate("nobody", "a")
    with pytest.raises(InvalidRequest, match="does not generate"):
        small.client.generate("words_encode", "a")


def test_a_file_that_ends_in_zero_bytes_arrives_whole(small, small_oracle, tmp_path):
    picture = Image.new("RGB", (32, 32), "white")
    picture.paste("black", (0, 0, 32, 8))  # A BMP stores its top rows last.
    picture.save(tmp_path / "zeros.bmp")
    assert (tmp_path / "zeros.bmp").read_bytes().endswith(bytes(700))
    rows = small.client.encode("eyes", image=tmp_path / "zeros.bmp", task="image_embeds").output
    np.testing.assert_allclose(rows, small_oracle.image_rows(picture), atol=1e-4)
    from_file = small.client.generate("eyes", image=tmp_path / "zeros.bmp")
    assert from_file == small.client.generate("eyes", image=picture)
    with (tmp_path / "zeros.bmp").open("rb") as file:
        assert from_file == small.client.generate("eyes", image=file)
