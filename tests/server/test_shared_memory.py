"""Large tensors in a /dev/shm of a given size."""

import pytest
from PIL import Image

from support import tiny
from support.serving import private_tmpfs, serving, together
from triptych import InternalError, InvalidRequest
from triptych_export.export import ExportOptions, export


@pytest.mark.long
@pytest.mark.parametrize(("size", "must_succeed"), [("2g", True), ("64m", False)])
def test_the_largest_images_succeed_or_name_the_remedy(
    eyes_repository, tmp_path, size, must_succeed
):
    """2g is the documented size, and 64m Docker's default."""
    private = private_tmpfs(size)
    Image.new("RGB", (4700, 4700), "red").save(tmp_path / "large.bmp")
    large = (tmp_path / "large.bmp").read_bytes()
    assert 63 * 2**20 < len(large) <= 64 * 2**20

    with serving(eyes_repository, prefix=private) as (_, _, client):

        def ask(index):
            try:
                return (client.generate if index % 2 else client.embed)("eyes", image=large)
            except InternalError as error:
                return error

        failures = [one for one in together(ask, range(16)) if isinstance(one, InternalError)]
        assert not (must_succeed and failures)
        assert all("shm-size" in str(failure) for failure in failures)
        assert client.generate("eyes", image=Image.new("RGB", (9, 9)), max_tokens=1).token_ids


@pytest.mark.slow
def test_a_response_too_large_for_shared_memory_is_an_error_not_a_hang(tmp_path):
    wide = tiny.save_gpt2(tmp_path / "wide", n_embd=768, n_layer=1)
    export(str(wide), tmp_path / "out", ExportOptions(precision="fp32", skip_verify=True))
    with serving(tmp_path / "out", prefix=private_tmpfs("24m")) as (_, _, client):
        with pytest.raises(InternalError, match="shm-size"):
            client.encode("wide", ["a" * 120] * 70, task="token_embed")
        assert client.embed("wide", ["a" * 120] * 8).shape == (8, 768)
    with serving(tmp_path / "out", prefix=private_tmpfs("24m")) as (_, _, client):
        # A refused request leaves one stage's pool so large that the next one's cannot grow.
        with pytest.raises(InvalidRequest):
            client.embed("wide", image=bytes(19 * 2**20))
        with pytest.raises(InternalError, match="shm-size"):
            client.encode("wide", ["a" * 120] * 8, task="token_embed")
        assert client.embed("wide", "a").shape == (1, 768)
