import csv
import gzip
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mentored import MentoredError
from mentored.files.prompts import PromptRow, read_prompts

PAIRS = [("Où est le café, s’il vous plaît ?", "Là"), ('Say "hi"; twice', "hi hi")]
CHAT = [{"role": "user", "content": "Hi"}]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_prompts(folder / name))

    return read


def table(rows, header=("prompt", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


LAYOUTS = {
    "comma.csv": table(PAIRS),
    "semicolon.csv": "sep=;\n" + table(PAIRS, (" Prompt", "ANSWER "), delimiter=";"),
    "titled.csv": "Prompt\nexported today,,\n\n" + table(PAIRS) + ",\n\n",
    "quoted.csv": table(PAIRS, quoting=csv.QUOTE_ALL, lineterminator=" \r"),
    "joined.csv": table(PAIRS[:1]) + table(PAIRS[1:]),
    "excel.txt": table(PAIRS, delimiter="\t"),
    "table.md": "| prompt | answer |\n|---|:-:|\n" + "".join(f"| {p} | {a} |\n" for p, a in PAIRS),
    "lines.jsonl": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "lines": "\n".join(map(json.dumps, RECORDS)),
    "fenced.jsonl": "```json\n" + "\n".join(map(json.dumps, RECORDS)) + "\n```\n",
    "commented.jsonl": "// exported\n" + "\n# next\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2),
    "objects.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_and_encoding_reads_alike(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"):
        rows = read(name, LAYOUTS[name].encode(encoding))
        assert [(row.prompt, row.answer) for row in rows] == PAIRS, encoding
        assert [row.index for row in rows] == [0, 1]


def test_plain_text_is_taken_as_it_stands(read):
    prompts = ["Question, if I may", '"Quoted"', "  indented", "# 1", "{x}", "a\u2028b", "prompt"]
    rows = read("plain.txt", "\r\n\r\n".join(prompts))
    assert rows == [PromptRow(i, 2 * i + 1, prompt) for i, prompt in enumerate(prompts)]


def test_a_table_of_one_column_needs_no_quotes(read):
    rows = read("one.csv", 'prompt\nHello, world\n"Hi" in French\n"two\nlines"\n')
    assert [row.prompt for row in rows] == ["Hello, world", '"Hi" in French', "two\nlines"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.text('ab,;|\t"\n é', min_size=1).filter(lambda t: t == t.strip()), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_what_the_csv_module_writes_is_read_back(read, prompts, separator):
    rows = read("any.csv", table(enumerate(prompts), ("id", "prompt"), delimiter=separator))
    assert [(row.id, row.prompt) for row in rows] == [(str(i), p) for i, p in enumerate(prompts)]


def test_a_bad_row_of_a_table_spoils_no_other(read):
    rows = read("bad.csv", 'id,prompt\n1,"open\n2,fine\n3,a,b\n4,\n5,"good, too"\n')
    assert [row.prompt for row in rows] == [None, "fine", None, None, "good, too"]
    assert rows[0].error.startswith("line 2: a quote")
    assert rows[2].error.startswith("line 4: 3 cells under 2")
    assert (rows[3].id, rows[3].error) == ("4", "line 5: the prompt is empty")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "cut', "not valid JSON"),
        ('{"text": "a"}', "among the keys ['text']"),
        ('{"prompt": NaN}', "empty"),
        ('{"prompt": 5}', "must be text"),
        ('{"prompt": "\\ud83d"}', "U+D83D"),
        ('{"messages": []}', "list of chat messages"),
        ('{"messages": [{"role": "user"}]}', "a role and a content"),
        ("[" * 100_000, "nested"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_json_line_spoils_no_other(read, line, cause):
    first, bad, last = read("bad.jsonl", f'"a"\n{line}\n{{"prompt": "b", "id": 0, "answer": 18}}')
    assert (first.prompt, bad.prompt, last) == ("a", None, PromptRow(2, 3, "b", "18", 0))
    assert bad.error.startswith("line 2: ")
    assert cause in bad.error


def test_chat_messages_in_all_their_forms(read):
    parts = [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}]
    replied = [*CHAT, {"role": "assistant", "content": "Hello"}]
    lines = [CHAT, {"messages": parts}, {"prompt": CHAT}, {"messages": replied}]
    rows = read("chat.jsonl", "\n".join(map(json.dumps, lines)))
    rows += read("chat.csv", table([[json.dumps(CHAT)]], ["messages"]))
    assert [row.prompt for row in rows] == [CHAT] * 5
    assert [row.answer for row in rows] == [None, None, None, "Hello", None]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", " \n\n", "is empty"),
        ("a.csv", "prompt,answer\n", "no prompts"),
        ("a.csv", "id,text\n1,a\n", "no column named prompt"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("a.json", '[\n"a",\n"b"', "does not end"),
        ("a.xlsx", b"PK\x03\x04....", "workbook"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0), "gzip"),
        ("a.bin", bytes(range(256)), "not a text file"),
        ("a.txt", "a\nПривет, мир".encode("cp1251"), "line 2: not UTF-8"),
        ("a.txt", "こんにちは".encode("cp932"), "Save it as UTF-8"),
        ("a.txt", "hello".encode("utf-16")[:-1], "damaged"),
    ],
)
def test_a_fault_of_the_whole_file_raises(read, name, content, cause):
    with pytest.raises(MentoredError, match=cause):
        read(name, content)


def test_a_missing_file_raises_before_iteration(tmp_path):
    with pytest.raises(MentoredError, match="No such file"):
        read_prompts(tmp_path / "missing.txt")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from(["a.txt", "a.csv", "a.json", "a.jsonl"]),
    st.lists(
        st.sampled_from([*'{}[]",;:\n \\1', "prompt", '"messages"', "id"]).map(str.encode)
        | st.binary(max_size=2)
    ).map(b"".join),
)
def test_any_bytes_give_rows_or_a_message(read, name, content):
    try:
        rows = read(name, content)
    except MentoredError:
        return
    assert rows
    assert all((row.prompt is None) != (row.error is None) for row in rows)


@pytest.mark.parametrize(
    ("name", "line"), [("a.txt", "%s"), ("a.csv", '"%s",1'), ("a.jsonl", '{"prompt": "%s"}')]
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, line):
    header = "prompt,answer\n" if name == "a.csv" else ""
    (tmp_path / name).write_text(header + (line % ("word " * 400) + "\n") * 2000)
    tracemalloc.start()
    count = sum(row.error is None for row in read_prompts(tmp_path / name))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000
    assert peak < (tmp_path / name).stat().st_size / 10
