import datetime
import json
import tracemalloc

import pyarrow.parquet
import pytest
from fpdf import FPDF

from vecpact import Document, Fields, Sources
from vecpact.data.documents import IngestIssue

EXPECTED_DOCUMENTS = [
    Document("007", 'Café, "naïve"\n向量', "One", {"lang": "fr"}),
    Document("b", "red fox", "", {"lang": "en"}),
]
RECORDS = [
    {"_id": document.id, "title": document.title, "text": document.text, **document.metadata}
    for document in EXPECTED_DOCUMENTS
]
CSV_CONTENT = 'id,title,text,lang\n007,One,"Café, ""naïve""\n向量",fr\nb,,red fox,en\n'
CONTENT_BY_FILE_NAME = {
    "a.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "list.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"documents": RECORDS}),
    "a.csv": CSV_CONTENT,
    "spreadsheet.CSV": 'Export\n\nID;Title;Text;lang\n007;One;"Café, ""naïve""\n向量";fr\n;;;\nb;;red fox ;en ',
    "a.tsv": 'id\ttitle\ttext\tlang\n007\tOne\t"Café, ""naïve""\n向量"\tfr\nb\t\tred fox\ten\n',
}


def read_file(path, fields=None):
    """Return a Document or an IngestIssue for each record."""
    records = Sources(path, fields=fields).read(path.parent)
    return [record if isinstance(record, IngestIssue) else record.document for record in records]


def write_and_read(path, content, fields=None):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_file(path, fields)


def summarize_records(records):
    """Return the id of each document, and the status and line number of each issue."""
    return [
        f"{record.status} {record.location.line}" if isinstance(record, IngestIssue) else record.id
        for record in records
    ]


def write_pdf(path, *pages):
    document = FPDF()
    document.set_font("helvetica")
    for text in pages:
        document.add_page()
        document.text(20, 20, text)
    document.output(path)


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_every_format_gives_the_same_documents(tmp_path, file_name, byte_order_mark, line_ending):
    content = byte_order_mark + CONTENT_BY_FILE_NAME[file_name].replace("\n", line_ending)

    assert write_and_read(tmp_path / file_name, content) == EXPECTED_DOCUMENTS


@pytest.mark.parametrize("file_name", CONTENT_BY_FILE_NAME)
def test_utf16_file_is_rejected_with_advice(tmp_path, file_name):
    (issue,) = write_and_read(tmp_path / file_name, CONTENT_BY_FILE_NAME[file_name].encode("utf-16"))

    assert issue.status == "rejected"
    assert "save it as UTF-8" in issue.cause


def test_parquet_with_named_fields(tmp_path):
    table = pyarrow.table({"key": [1], "answer": ["hi"], "day": [datetime.date(2020, 1, 2)], "score": [0.5]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")

    documents = read_file(tmp_path / "a.parquet", Fields(id="key", text="answer", metadata=["day"]))

    assert documents == [Document("1", "hi", "", {"day": "2020-01-02"})]


@pytest.mark.parametrize("fields", [Fields(id="nope"), Fields(text="nope")])
def test_misspelled_required_field_is_rejected(tmp_path, fields):
    issues = write_and_read(tmp_path / "a.csv", CSV_CONTENT, fields)

    assert all("no 'nope' field" in issue.cause for issue in issues)


def test_misspelled_optional_field_is_logged(tmp_path, caplog):
    write_and_read(tmp_path / "a.csv", CSV_CONTENT, Fields(title="titel", metadata=["lang"]))

    assert caplog.messages == [f"{tmp_path / 'a.csv'}: no record has the field 'titel'; check its spelling"]


@pytest.mark.parametrize("field", ["text", "id", "note"])
def test_lone_surrogate_is_rejected_with_its_line_number(tmp_path, field):
    rows = [{"id": "a", "text": "hi"}, {"id": "b", "text": "hi", field: "\ud83d"}, {"id": "c", "text": "hi"}]

    records = write_and_read(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))

    assert summarize_records(records) == ["a", "rejected 2", "c"]
    assert b"lone surrogate" in str(records[1]).encode()


def test_oversized_line_is_rejected_without_being_loaded_into_memory(tmp_path):
    lines = [json.dumps({"id": str(number), "text": "hi"}) for number in range(101)]
    lines[50] = json.dumps({"id": "50", "text": "x" * 50_000_000})
    (tmp_path / "a.jsonl").write_text("\n".join(lines))

    tracemalloc.start()
    records = read_file(tmp_path / "a.jsonl")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert summarize_records(records) == [*map(str, range(50)), "rejected 51", *map(str, range(51, 101))]
    assert peak_bytes < len(lines[50])


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("quote.csv", b'id,text\nb,"never closed\nc,hi\n'),
        ("cells.csv", b"id,text\nb,one, two\nc,hi\n"),
        ("latin.csv", b"id,text\nb,caf\xe9\nc,hi\n"),
        ("truncated.jsonl", b'\n{"id": "b", "te\n{"id": "c", "text": "hi"}'),
        ("deep.jsonl", b"\n" + b"[" * 100_000 + b'\n{"id": "c", "text": "hi"}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_record_does_not_affect_the_next_one(tmp_path, file_name, content):
    assert summarize_records(write_and_read(tmp_path / file_name, content)) == ["rejected 2", "c"]


def test_every_file_in_a_directory_is_counted_and_pdf_hits_have_page_numbers(index, tmp_path):
    directory = tmp_path / "docs"
    directory.mkdir()
    write_pdf(directory / "text.pdf", "red fox", "", "blue sea")
    write_pdf(directory / "scan.pdf", "")
    for name, content in {"a.md": "# hi", "b.txt": "cat", "empty.txt": "", "c.png": "x", "broken.pdf": "x"}.items():
        (directory / name).write_text(content)

    report = index.ingest(Sources(directory))

    assert (report.stored, report.skipped, report.rejected) == (3, 3, 1)
    causes = {issue.location.source: issue.cause for issue in report.problems}
    assert "scanned" in causes["docs/scan.pdf"]
    hits = index.search("sea", where={"page": 3})
    assert [(hit.id, hit.text) for hit in hits] == [("docs/text.pdf", "blue sea")]


@pytest.mark.parametrize(
    "content",
    [
        "id,type,message\n1,image,A photo\n2,text,Flour comes\n3,text,Rye\n",
        ",type,message\n0,text,A photo\n1,image,Rye\n",
        "name,type\nid,text\nyear,integer\n",
        "id;type;message\n1;mail;a photo,text,a film\n2;mail;Rye\n",
        "message\nred fox\ntext\nblue sea\n",
        'message\n"red fox\n\ntext\n"\nblue sea\n',
    ],
)
def test_data_row_is_never_used_as_the_header(tmp_path, content):
    (issue,) = write_and_read(tmp_path / "a.csv", content)

    assert issue.status == "rejected"
    assert "name one with `fields.text`" in issue.cause


@pytest.mark.parametrize(
    ("content", "expected_texts"),
    [
        ('text\nred fox\n""\nblue sea\ntext\ngreen tree\n', ["red fox", "", "blue sea", "text", "green tree"]),
        ("text\nred fox\n\nblue sea\n\n\n", ["red fox", "", "blue sea"]),
        ('text\nred fox\n""\n', ["red fox", ""]),
        ("text,lang\nred fox,en\n,\n\nblue sea,en\n,\n", ["red fox", "", "blue sea"]),
        ("text,lang\nred fox,en\n  \nblue sea,en\n", ["red fox", "blue sea"]),
        ("sep=,\n# Exported today\ntext\nred fox\n", ["red fox"]),
        ("text,kind\nred fox,animal\nid,text\n", ["red fox", "id"]),
        ("Report,,\nExported:,2027,\n,,\nid,text,lang\n1,red fox,en\n", ["red fox"]),
        ('id,text,"two\nlines"\n1,red fox,x\n\ufeffid,text,"two\nlines"\n2,sea,y\n', ["red fox", "sea"]),
    ],
)
def test_each_csv_row_is_one_record(tmp_path, content, expected_texts):
    documents = write_and_read(tmp_path / "a.csv", content)

    assert [document.text for document in documents] == expected_texts


def test_tsv_rows_between_two_unbalanced_quotes_are_not_merged(tmp_path):
    records = write_and_read(tmp_path / "a.tsv", 'id\ttext\na\t"Hello\nb\tred fox\nc\tscreen of 12"\nd\tsea\n')

    assert summarize_records(records) == ["rejected 2", "d"]
    assert "lines 2 to 4" in records[0].cause


def test_embed_command_fails_on_an_empty_row_instead_of_shifting_later_rows(cli, bundle, tmp_path):
    (tmp_path / "a.csv").write_text('text\nred fox\n""\nblue sea\ntext\ngreen tree\n')

    result = cli("embed", bundle, "a.csv", "-o", "a.npy", status=1)

    assert "a.csv:3: the text is empty" in result.stderr
