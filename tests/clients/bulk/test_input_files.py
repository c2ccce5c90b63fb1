"""Text, CSV and JSON Lines as people save them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych import TriptychError
from triptych.bulk.reading import RowSource

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
ENDS = st.sampled_from(["\n", "\r\n", "\r"])
CZECH = """Děkuji za rychlé doručení, zboží přišlo v pořádku.
Karta mi nefunguje a nemůžu zaplatit, prosím o pomoc.
Cena je příliš vysoká, ale kvalita je výborná.
Potřebuji změnit své heslo a přidat nové číslo účtu."""
FRENCH = (
    "Le café était déjà fermé à cause de la tempête. Nous avons dîné près de la rivière, où les "
    "élèves répétaient une pièce de théâtre. Après la fête, ma mère a préparé des crêpes légères. "
    "Le lendemain, le garçon a réservé une chambre à côté du musée, et il a payé très cher."
)
TURKISH = """Kargo çok h\u0131zl\u0131 geldi, teşekkür ederim.
Ürün beklediğim gibi değil, iade etmek istiyorum.
Şifremi unuttum ve hesab\u0131ma giriş yapam\u0131yorum.
Kart\u0131m çal\u0131şm\u0131yor, yard\u0131m eder misiniz?"""


def texts(alphabet):
    return st.lists(st.text(alphabet, min_size=1).filter(str.strip), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def rows(name, content, **options):
        (path := tmp_path_factory.getbasetemp() / name).write_bytes(content)
        return list(RowSource(path, **options))

    return rows


@given(
    texts('a é😀,;|\t"\n'),
    ENCODINGS,
    ENDS,
    st.sampled_from(",;\t|"),
    st.sampled_from([["text"], ["ID", " Text ", "prompt"], ["n", "SENTENCE"]]),
    st.sampled_from(["", "Answers, spring; all\n\n", "sep=;\n"]),
)
def test_any_csv_gives_the_clean_files_rows(read, items, encoding, end, delimiter, header, title):
    file, at = io.StringIO(), min(1, len(header) - 1)
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
    writer.writerow(header)
    for item in items:
        writer.writerows(
            [[item if n == at else "7" for n in range(len(header))], [""] * len(header), []]
        )
    rows = read("rows.CSV", (title + file.getvalue()).replace("\n", end).encode(encoding))
    # Each cleared record keeps its place, but for the one below the data.
    expected = [row for item in items for row in ((item, None), (None, "the row is empty"))][:-1]
    assert [(row.text, row.error) for row in rows] == expected
    assert rows[0].line == title.count("\n") + 2


@given(texts('a é😀,"\u2028\x0c'), ENCODINGS, ENDS)
def test_any_text_or_json_lines_file_gives_the_clean_files_rows(read, items, encoding, end):
    objects = [json.dumps({"Text": item}, ensure_ascii=False) for item in items]
    for name, lines in (("rows.txt", items), ("rows.jsonl", objects)):
        rows = read(name, (end * 2).join(lines).encode(encoding))
        assert [(row.line, row.text) for row in rows] == [
            (2 * n + 1, t) for n, t in enumerate(items)
        ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "one\ntwö\n".encode("utf-16-le"), ["one", "twö"]),
        ("a.txt", "привет мир\nещё".encode("utf-16-be"), ["привет мир", "ещё"]),  # noqa: RUF001
        ("a.csv", b"Question,,\nid,text,label\n1,hello,input", ["hello"]),
        ("a.csv", b"My notes\ntext\na, b", ["a, b"]),
        ("a.csv", b"Text\nhello, input\nb", ["hello, input", "b"]),
        ("a.csv", b'id, text\n1, "a, b"\n\xef\xbb\xbfID, Text\n2, c', ["a, b", "c"]),
        ("a.csv", b'id,text,"notes\n(x)",z\n1,a,b,c', ["a"]),
        ("a.tsv", b'id\ttext\n1\t"Great" film\n2\t"so\n3\tc', ['"Great" film', '"so', "c"]),
        ("a.txt", "one\ntwo\n".encode("utf-32-le"), ["one", "two"]),
        ("a.csv", "id,text\n1,😀 é\n".encode("utf-32-be"), ["😀 é"]),
        ("a.txt", "„Spaß“\n« voilà\xa0»".encode("cp1252"), ["„Spaß“", "« voilà\xa0»"]),
        ("a.txt", b"one\ncaf\x81\nthree", ["one", "2: this is not in the", "three"]),
        ("a.txt", b"one\ncaf\xe9\nthree", ["one", "café", "three"]),
        ("a.txt", b"caf\xc3\xa9\ncaf\xe9\n", ["café", "2: this is not in the"]),
        ("a.txt", b"JOS\xc9\x92S\ncaf\xe9\nth\xe9", ["JOS\xc9\u2019S", "café", "thé"]),
        ("a.txt", b"one\0two\nthree and four\n", ["one\0two", "three and four"]),
        ("a.csv", b'text\na\n""\n \nb\n""\n', ["a", "3: the row is empty", "b"]),
        ("a.tsv", b"id\ttext\n\t\n\n2\tb\n\t\n", ["2: the row is empty", "b"]),
        ("a.csv", b"id,text\n1,a,b\n2,\n3,c", ["2: the row has 3 cells", "3: the row has no", "c"]),
        ("a.csv", b'id,text\n1,"a"b\n2,c\n3,"d\n4,e', ["2: a quote is", "c", "4: a quote is", "e"]),
        (
            "a.jsonl",
            b'"a"\n{\n{"text": []}\n{"x": 1}',
            ["a", "2: this is not JSON", "3: the text is", "4: no column"],
        ),
    ],
)
def test_a_bad_row_has_its_line_and_the_rest_are_kept(read, name, content, expected):
    found = [f"{row.line}: {row.error}" if row.error else row.text for row in read(name, content)]
    assert [one[: len(start)] for one, start in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize("num_plain_rows", [0, 10_000])
@pytest.mark.parametrize(
    "text",
    ["It\u2019s £5", "“Great” \u2013 €5…", "Hyvää päivää. Älä jää tänne.", "L\u2019été à Orléans"],
)
def test_a_windows_csv_gives_the_clean_files_rows(read, text, num_plain_rows):
    content = "id,text\r\n" + "1,plain\r\n" * num_plain_rows + f"2,{text}\r\n" * 3
    rows = read("a.csv", content.encode("cp1252"))
    assert [(row.text, row.error) for row in rows[num_plain_rows:]] == [(text, None)] * 3


def test_windows_1252_is_never_assumed_without_a_word(read):
    told = []
    read("a.txt", "Dvořák".encode(), tell=told.append)
    assert told == []
    read("a.txt", "Dvořák".encode("cp1250"), tell=told.append)
    assert "is read as Windows-1252, as in 'Dvoøák'" in told[0]


def test_a_line_end_or_a_character_may_lie_across_two_blocks(read):
    for encoding in ("utf-8", "utf-16"):
        lines = ["é" * 70_001, *(f"{n} 😀" for n in range(20_000))]
        for end in ("\r\n", "\r"):
            rows = read("a.txt", end.join(lines).encode(encoding))
            assert [(row.line, row.text) for row in rows] == list(enumerate(lines, 1))


def test_utf_8_that_was_cut_inside_a_character_is_not_taken_for_a_code_page(read):
    cut, whole = read("a.txt", "café €".encode()[:-1] + "\nthé\n".encode())
    assert "not in the file's encoding" in cut.error
    assert whole.text == "thé"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"query,sentence\na,b", "'query' and 'sentence' could each be the text"),
        ("a.csv", b"review,stars\na,1", "name one with --column"),
        ("a.csv", b"id,review,kind\n1,Where?,question\n2,Great,praise", "could be the header"),
        ("a.txt", "one\nпривет мир".encode("cp1251"), "code page cp1251"),  # noqa: RUF001
        ("a.txt", CZECH.encode("cp1250"), "code page cp1250; save it as UTF-8"),
        ("a.txt", TURKISH.encode("cp1254"), "code page cp1254"),
        ("a.txt", FRENCH.encode("mac-roman"), "code page mac-roman"),
        ("a.txt", FRENCH.encode("cp850"), "code page cp850"),
        ("a.txt", bytes(range(32)), "is not text"),
        ("a.csv", b"PK\3\4", "a workbook"),
        ("a.json", b'[\n{"text": "a"}]', "one JSON array"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_ambiguity(read, name, content, message):
    with pytest.raises(TriptychError, match=message):
        read(name, content)
