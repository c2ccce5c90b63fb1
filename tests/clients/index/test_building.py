"""`triptych embed --out FILE.parquet`, against the real server."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from support.serving import CLI, wait_until
from triptych import Client, Unreachable

PHOTOS = "embed --model eyes --input photos --out index.parquet"
TEXTS = "embed --model words --input in.txt --out index.parquet"


def column(name):
    return pq.read_table("index.parquet")[name].to_pylist()


def files():
    return sorted(path.name for path in Path().glob("index.*"))


def test_a_table_keeps_its_columns_and_a_bad_row_costs_only_itself(call, server):
    header = "review,Error,input_error,text,,zip,zip"
    Path("in.csv").write_text(f"{header}\none,a,b,c,d,007,1\n{'x' * 500},e\ntwo\n")
    done = call("embed --model words --input in.csv --column review --out index.parquet")

    assert (done.exit_code, files()) == (1, ["index.parquet"])
    assert "in.csv, line 3: the text makes" in done.stderr
    assert "'Error' is stored as 'input_input_Error'" in done.stderr
    first, bad, _ = pq.read_table("index.parquet").to_pylist()
    expected = {"text": "one", "review": "one", "input_input_Error": "a", "input_error": "b"}
    expected |= {"input_text": "c", "column_5": "d", "zip": "007", "zip_7": "1", "error": None}
    assert {name: first[name] for name in expected} == expected
    assert (bad["input_input_Error"], bad["line"], "--truncate" in bad["error"]) == ("e", 3, True)
    vectors = np.array(column("embedding"))
    assert_allclose(vectors[[0, 2]], server.client.embed("words", ["one", "two"]), atol=1e-5)
    assert np.isnan(vectors[1]).all()


def test_values_of_json_lines_come_back_as_they_were(call, search):
    values = {
        "flag": [True, False],
        "count": [2**60, 1],
        "price": [1, 2.5],
        "exact": [2**60 + 1, 0.5],
        "huge": [2**70, 1],
        "mixed": ["1", 1],
        "truth": [True, 1],
        "tags": [["a", "é"], {"b": None}],
        "score": [None, "mine"],
        "": ["blank", None],
    }
    rows = [{name: both[n] for name, both in values.items()} for n in range(2)]
    lines = [json.dumps(row | {"text": f"row {n}"}) for n, row in enumerate(rows)]
    lines += [r'{"text": "row 2", "late": "\ud83d", "price": 1e999}', r'"\ud83d"', "not JSON"]
    Path("in.jsonl").write_text("\n".join(lines))

    call("embed --model chatty --input in.jsonl --out index.parquet")

    hits = sorted(search("index.parquet row"), key=lambda hit: hit["index"])
    expected = [row | {"late": None} for row in rows] + [dict.fromkeys(values) | {"late": "?"}]
    assert [hit["columns"] for hit in hits] == expected
    assert [type(hit["columns"]["truth"]) for hit in hits[:2]] == [bool, int]
    schema = pq.read_schema("index.parquet")
    types = [schema.field(name).type for name in ("flag", "count", "price", "mixed")]
    assert types == [pa.bool_(), pa.int64(), pa.float64(), pa.string()]
    assert [error is not None for error in column("error")] == [False] * 3 + [True] * 2


def test_a_second_run_embeds_only_new_and_changed_files(call, server, photos, sent):
    (photos / "broken.jpg").write_bytes(b"\0junk")
    assert call(PHOTOS).exit_code == 1
    (photos / "green.bmp").unlink()
    (photos / "blue.bmp").rename(photos / "renamed.bmp")
    Image.new("RGB", (9, 9), "black").save(photos / "broken.jpg")
    # The same size and the same time, as a photo tool may leave them.
    before = (photos / "red.bmp").stat()
    Image.new("RGB", (9, 9), "white").save(photos / "red.bmp")
    os.utime(photos / "red.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    sent.clear()

    done = call(PHOTOS)

    assert (done.exit_code, sent) == (0, ["broken.jpg", "red.bmp"])
    assert "has 4 rows (it had 5): 2 embedded, 2 reused, 0 failed" in done.stderr
    paths = sorted(photos.iterdir())
    assert column("image") == list(map(str, paths))
    assert_allclose(column("embedding"), server.client.embed("eyes", image=paths), atol=1e-5)


def test_an_unchanged_file_is_not_read_and_a_copied_one_is_not_embedded(
    call, photos, sent, monkeypatch
):
    call(PHOTOS)
    sent.clear()
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert call(PHOTOS).exit_code == 0
    shutil.copytree(photos, "copy")
    assert call("embed --model eyes --input copy --out index.parquet").exit_code == 0
    assert (sent, column("image")[0]) == ([], "copy/blue.bmp")


def test_a_second_run_embeds_only_new_texts_and_takes_the_new_columns(call, server, sent):
    command = "embed --model words --input in.csv --out index.parquet"
    Path("in.csv").write_text("text,label\none,a\ntwo,b\nthree,c\n")
    call(command)
    Path("in.csv").write_text("text,label\nthree,d\nfour,e\none,f\n")
    sent.clear()
    call(command)
    assert (sent, column("label")) == (["four"], ["d", "e", "f"])
    assert_allclose(column("embedding"), server.client.embed("words", column("text")), atol=1e-5)


def test_a_file_that_changes_on_its_way_gets_no_vector(call, photos, monkeypatch):
    encode = Client.encode

    def after_a_change(*arguments, **options):
        Image.new("RGB", (20, 20)).save(photos / "blue.bmp")
        return encode(*arguments, **options)

    monkeypatch.setattr(Client, "encode", after_a_change)
    call(PHOTOS)
    assert column("error") == ["the image changed while it was being read", None, None, None]


def test_a_table_of_pictures_embeds_them_or_with_column_their_texts(call, server, photos):
    os.mkfifo(photos / "pipe.jpg")
    rows = ["red.bmp,a", "gone.jpg,b", "pipe.jpg,c", ",d"]
    (photos / "metadata.csv").write_text("\n".join(["file_name,text", *rows]))
    command = "embed --model eyes --input photos/metadata.csv --out index.parquet"

    done = call(command)
    vectors = column("embedding")
    assert_allclose(vectors[0], server.client.embed("eyes", image=photos / "red.bmp")[0], atol=1e-5)
    assert_allclose(vectors[3], server.client.embed("eyes", "d")[0], atol=1e-5)
    assert [error is not None for error in column("error")] == [False, True, True, False]
    assert "mixes 1 pictures and 1 texts" in done.stderr

    assert call(f"{command} --column text").exit_code == 0
    assert_allclose(column("embedding"), server.client.embed("eyes", list("abcd")), atol=1e-5)
    assert column("image")[0] == "photos/red.bmp"


def test_a_name_that_is_not_utf8_costs_one_row(call, photos):
    shutil.copy(photos / "red.bmp", photos / os.fsdecode(b"z\xe9.bmp"))
    call(PHOTOS)
    assert [error and "rename it" in error for error in column("error")] == [None] * 4 + [True]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (TEXTS.replace("words", "spelling"), "cannot be mixed"),
        (f"{TEXTS} --pooling mean", "pooling unset, not 'mean'"),
        (f"{TEXTS} --truncate 1", "truncate unset, not 1"),
        ("embed --model words other --out index.parquet", "most of its 2 rows would be dropped"),
    ],
)
def test_only_rebuild_replaces_an_index_with_another(call, command, words):
    Path("in.txt").write_text("one\ntwo\n")
    call(TEXTS)
    old = Path("index.parquet").read_bytes()

    assert words in str(call(command).exception)
    assert Path("index.parquet").read_bytes() == old

    assert call(f"{command} --rebuild").exit_code == 0
    printed = call(command.replace("--out index.parquet", "--json")).stdout.splitlines()
    fresh = [json.loads(line)["embedding"] for line in printed]
    assert_allclose(column("embedding"), fresh, atol=1e-5)
    assert files() == ["index.parquet"]


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        ("", "", "has no text or picture"),
        ("x" * 500, "", "every row failed"),
        ("one", "--rebuild --dimensions 3", "not a matryoshka"),
        ("one", "--rebuild --pooling all", "one vector for each row"),
    ],
)
def test_a_run_that_fails_leaves_the_index_and_nothing_else(call, content, options, words):
    Path("in.txt").write_text("one\ntwo\n")
    call(TEXTS)
    old = Path("index.parquet").read_bytes()
    Path("in.txt").write_text(content)
    assert words in str(call(f"{TEXTS} {options}").exception)
    assert (Path("index.parquet").read_bytes(), files()) == (old, ["index.parquet"])


def test_a_file_that_is_not_an_index_is_not_replaced(call):
    Path("in.txt").write_text("one\n")
    pq.write_table(pa.table({"mine": [1]}), "index.parquet")
    assert "did not write; choose another --out" in str(call(TEXTS).exception)
    assert column("mine") == [1]


def test_an_interrupted_update_leaves_the_index_and_resumes(call, server, monkeypatch, sent):
    texts = [f"text {n}" for n in range(300)]
    Path("in.txt").write_text(texts[0])
    call(TEXTS)
    Path("index.parquet").chmod(0o600)
    Path("in.txt").write_text("\n".join(texts))
    encode = Client.encode

    def until_the_last(self, model, texts, **options):
        if "text 299" in texts:
            raise Unreachable("the server is gone")
        return encode(self, model, texts, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "encode", until_the_last)
        assert isinstance(call(TEXTS).exception, Unreachable)
    assert column("text") == texts[:1]
    assert Path("index.parquet.progress").stat().st_mode & 0o777 == 0o600
    assert "unfinished work that was made with" in str(call(f"{TEXTS} --pooling mean").exception)

    sent.clear()
    assert "Resuming" in call(TEXTS).stderr
    assert (sent, files()) == (texts[257:], ["index.parquet"])
    assert_allclose(column("embedding"), server.client.embed("words", texts), atol=1e-5)


@pytest.mark.slow
def test_a_running_job_keeps_another_out_and_resumes_after_a_kill(call, server, sent):
    texts = [f"text {n}" for n in range(1900)]
    command = "embed --model words --out index.parquet"
    progress = Path("index.parquet.progress")
    arguments = [*CLI, *command.split(), f"--url={server.url}"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE) as process:
        try:
            process.stdin.write("".join(f"{text}\n" for text in texts[:1800]).encode())
            process.stdin.flush()
            wait_until(lambda: progress.exists() and b"export_id" in progress.read_bytes())
            # SQLite clears the start of its own journal when a commit is complete.
            wait_until(lambda: not any(Path(f"{progress}-journal").read_bytes()[:8]))
            assert "another run is writing" in str(call(command, input="one").exception)
        finally:
            process.kill()

    assert call(command, input="\n".join(texts)).exit_code == 0
    assert len(sent) <= len(texts) - 256
    assert_allclose(column("embedding"), server.client.embed("words", texts), atol=1e-5)
    assert files() == ["index.parquet"]
