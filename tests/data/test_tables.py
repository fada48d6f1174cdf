"""Every format, however it was saved, gives the rows that were written."""

import csv
import gzip
import io
import json
import os
import random

import pyarrow
import pyarrow.parquet
import pytest

from minirl import recipe as recipes
from minirl.config import DataConfig
from minirl.data.dataset import open_rows, open_train_and_eval
from minirl.utils.errors import UserError
from minirl.utils.limits import MAX_COLUMNS, MAX_DEPTH, MAX_ROW_BYTES
from tests import tiny

PIECES = [
    "a",
    "é",
    "字",
    "😀",
    " ",
    ",",
    ";",
    "\t",
    '"',
    "'",
    "\n\n",
    "\\",
    "{",
    "}",
    "\u2028",
    "\x85",
    "…",
    "null",
    "{{ 7 }}",
]


def read(*paths, **settings):
    return [row.columns for row in open_rows(list(map(str, paths)), DataConfig(**settings))]


def as_text(rows, kind, generator):
    if kind == "json":
        return json.dumps(rows, ensure_ascii=generator.random() < 0.5, indent=generator.choice([None, 2]))
    if kind == "jsonl":
        lines = [json.dumps(row, ensure_ascii=generator.random() < 0.5) for row in rows]
        return "".join(line + generator.choice(["\n", "\n\n", "\n \n", "\n{}\n"]) for line in lines)
    delimiter = "\t" if kind == "tsv" else generator.choice(",;\t" if len(rows[0]) > 1 else ",")
    quoting, file = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerows([[]] * generator.randint(0, 1) + [list(rows[0])] + [row.values() for row in rows])
    return file.getvalue()


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "tsv", "parquet"])
@pytest.mark.parametrize("seed", range(3))
def test_random_rows_come_back_as_they_were(tmp_path, kind, seed):
    generator = random.Random(seed)
    for _ in range(30):
        names = generator.sample(["prompt", "réponse", "a b", "x.y"], generator.randint(1, 4))
        rows = [
            {name: "".join(["q", *generator.choices(PIECES, k=generator.randint(0, 6))][::-1]) for name in names}
            for _ in range(generator.randint(1, 5))
        ]
        saved, path = list(rows), tmp_path / f"rows.{kind}"
        saved.insert(generator.randint(0, len(rows)), dict.fromkeys(names, generator.choice([None, ""])))
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(saved), path, row_group_size=2)
        else:
            text = as_text(saved, kind, generator).replace("\n", generator.choice(["\n", "\r\n", "\r"]))
            content = (generator.choice(["", "\ufeff"]) + generator.choice([text, text.rstrip("\r\n")])).encode()
            if generator.random() < 0.3:
                path, content = tmp_path / f"ROWS.{kind.upper()}.GZ", gzip.compress(content)
            path.write_bytes(content)
        assert read(path) == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "sep=;\nprompt;answer\nq, r;1\n"),
        ("a.csv", 'prompt, answer\n"q, r", 1\n'),
        ("a.csv", 'prompt ,answer,,\n"q, r",1,,\n,,,\nprompt ,answer,,\n'),
        ("a.csv", ',prompt,answer\n0,"q, r",1\n'),
        ("a.csv", '\ufeffprompt,answer\n\ufeffprompt,answer\n\ufeff"q, r",1\n'),
        ("a.csv", 'prompt,"answer\n"\n"q, r",1\n'),
        ("a.json", '{"prompt": "q, r", "answer": "1"}\n'),
        ("a.jsonl", '[{"prompt": "q, r", "answer": "1"}]'),
        ("a", '\ufeff  {"prompt": "q, r", "answer": "1"}\n\ufeff\n'),
    ],
)
def test_other_habits(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == [{"prompt": "q, r", "answer": "1"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'prompt,answer\n"two\nlines",1\nq, r,1\n', "line 4: the row has 3 cells, but line 1 names 2"),
        ("a.csv", b"prompt,answer\nq\nr,1\n", "line 2: the row has 1 cells"),
        ("a.csv", b"My sums\nquery,label\n", "line 2: .*Nothing may stand above"),
        ("a.csv", b"My sums, May\nprompt,answer\nq,1\n", "line 1: this seems to be a title, since line 2 names"),
        ("a.csv", b"My sums\n\nprompt\nq\n", "line 1: this seems to be a title, since line 3 names"),
        ("a.csv", b"prompt:answer\nq:1\n", 'line 1: .*one name.*"sep=:"'),
        ("a.csv", b'prompt,answer\nq,1\n"r,2\ns,3\n', "line 3: a quote is left open"),
        ("a.tsv", b'prompt\tanswer\n"Go" he said\t1\n', "line 2: a quote"),
        ("a.tsv", b'prompt\tanswer\n"a\t1\nb is 5"\t2\n', "line 2: a quote joins 2 lines"),
        ("a.csv", b"prompt,prompt\nq,r\n", "line 1: two columns"),
        ("a.csv", b"a,b;c\n1,2;3\n", "line 1: both ',' and ';'"),
        ("a.csv", b"prompt\nq\ncaf\xe9\n", "line 3: not UTF-8"),
        ("a.csv", "prompt,answer\nq,1\n".encode("utf-16"), "line 1: not UTF-8"),
        ("a.jsonl", '{"prompt": "q"}\n'.encode("utf-16"), "line 1: not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"a": 1}\r' * 5000 + b'{"a": "\xe9"}'), "line 5001: not UTF-8"),
        ("a.json.gz", gzip.compress(b"[" + b'{"a": 1},\n' * 5000 + b'{"a": "\xe9"}]'), "line 5001: not UTF-8"),
        ("a.csv", b"", "has no rows"),
        ("a.csv", b"prompt,answer\n", "has no rows"),
        ("a.json", b'[\n{"prompt": "q"},\n{"prompt" "r"}]', "line 3: not valid JSON"),
        ("a.json", b'[{"prompt": "q"}, 7]', "row 2: not a JSON object"),
        ("a.jsonl.gz", b"{}", "Not a gzipped file"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "q"}\n')[:-9], "ended before"),
        ("a.parquet", b"version 1", "cannot be read as Parquet"),
        ("a.xlsx", b"PK\x03\x04", "go by their suffix"),
        ("a.jsonl.gz", gzip.compress(b"\n" + b"x" * 2 * MAX_ROW_BYTES, 1), "line 2: .*limit of 16 MiB"),
        ("a.csv", b'prompt\n"' + b"x" * 99 + (b"\n" + b"x" * 99) * 170_000, "line 2: .*limit of 16 MiB"),
        ("a.json", b'[{"prompt": "' + b"x" * MAX_ROW_BYTES + b'"}]', "row 1: .*limit of 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_broken_or_ambiguous_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_a_short_float_in_parquet_stays_short(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"answer": pyarrow.array([0.1], pyarrow.float32())}), tmp_path / "a.parquet"
    )
    assert read(tmp_path / "a.parquet") == [{"answer": 0.1}]


def test_an_empty_cell_of_a_renamed_column_does_not_uncover_the_old_one(tmp_path):
    (tmp_path / "a.csv").write_text("query,prompt\n,old")
    assert read(tmp_path / "a.csv", columns=("prompt=query",)) == [{"query": None, "prompt": None}]


def test_patterns_and_links(tmp_path, recipe):
    (odd := tmp_path / "run[1]" / "deep").mkdir(parents=True)
    for name in ("b", "a"):
        (odd / f"{name}.csv").write_text(f"prompt\n{name}")
    assert read(odd.parent / "**/*.csv", odd / "a.csv") == [{"prompt": name} for name in "aba"]
    (odd / "a.csv").rename(tmp_path / "blob")
    (odd / "a.csv").symlink_to(tmp_path / "blob")  # as in the hub's cache
    assert read(*recipes.parse([str(recipe), "--data.train", str(odd / "a.csv")]).data.train) == [{"prompt": "a"}]
    for source, message in [
        (odd / "*.tsv", "No file matches"),
        (odd, "is a folder"),
        (tmp_path / "c.csv", "No such file"),
    ]:
        with pytest.raises(UserError, match=message):
            read(source)


def test_a_file_that_changes_under_a_run_is_noticed(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "q"}')
    os.utime(path, (0, 0))
    rows = open_rows([str(path)], DataConfig())
    path.write_text('{"prompt": "r"}')
    with pytest.raises(UserError, match="has changed"):
        list(rows)


def test_a_hub_data_set_with_its_subset_and_split(tmp_path, monkeypatch):
    """The library takes a folder for a repository, so it is the real one that reads the name."""
    import datasets

    (repository := tmp_path / "repository").mkdir()
    card = "---\nconfigs:\n"
    for subset in ("main", "other"):
        card += f"- config_name: {subset}\n  data_files:\n"
        for split in ("train", "test"):
            card += f"  - split: {split}\n    path: {subset}-{split}.jsonl\n"
            (repository / f"{subset}-{split}.jsonl").write_text(f'{{"prompt": "{subset} {split}"}}\n' * 3)
    (repository / "README.md").write_text(card + "---\n")
    load, places = datasets.load_dataset, {"owner/sums": str(repository)}
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, *more, **options: load(places[name], *more, **options, cache_dir=tmp_path),
    )
    assert read("owner/sums:main") == [{"prompt": "main train"}] * 3
    assert read("owner/sums:other:test[:2]") == [{"prompt": "other test"}] * 2
    with pytest.raises(UserError, match=r"owner/sums:mian is no file.*main"):
        read("owner/sums:mian")


@pytest.mark.parametrize(("source", "module"), [("owner/sums", "datasets"), ("a.parquet", "pyarrow")])
def test_a_missing_extra_is_named_and_then_reads_the_rows(tmp_path, monkeypatch, without, source, module):
    import datasets

    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.parquet", rows := [{"prompt": "q"}])
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_list(rows))
    with without(module):
        read(source)
    assert read(source) == rows


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("suffix", ["csv", "tsv"])
@pytest.mark.parametrize(
    "above", ["", "My sums\n", "My sums,,\n,,\nMade in May,,\n\n", '"Sums; by ""me""",,\n', "Question,,\n"]
)
def test_titles_separators_and_letter_case_change_no_row(tmp_path, above, suffix, delimiter):
    text = above + "QUESTION,Answer,Level\n,,\nq,1,2\n\nr,3,4\n,,\n"
    (path := tmp_path / f"a.{suffix}").write_text(text.replace(",", delimiter))
    rows = list(open_rows([str(path)], DataConfig()))
    assert [(row.get("question"), row.get("answer")) for row in rows] == [("q", "1"), ("r", "3")]
    assert rows[0].place.endswith(f"line {above.count(chr(10)) + 3}")


def test_a_title_is_told_from_a_header_by_the_names_in_data_columns(tmp_path):
    (path := tmp_path / "a.csv").write_text("My sums,\nQuery,kind\nq,question\n")
    assert read(path, columns=("prompt=query",)) == [{"Query": "q", "kind": "question", "prompt": "q"}]


def write(path, rows, schema=None):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, schema), path, row_group_size=1)
    elif path.suffix == ".csv":
        path.write_text(",".join(rows[0]) + "\n" + ",".join(rows[0].values()))
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_the_limit_on_columns(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("minirl.data.text_tables.MAX_COLUMNS", limit := MAX_COLUMNS // 100)
    row = {f"c{number}": "1" for number in range(limit)}
    assert read(write(tmp_path / f"a.{suffix}", [row])) == [row]
    with pytest.raises(UserError, match=f"a.{suffix}.*: there are {limit + 1} columns, and the limit is {limit}"):
        read(write(tmp_path / f"a.{suffix}", [row | {"more": "1"}]))


@pytest.mark.parametrize("form", ["{}", "[{}]"])
@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 600, 100_000])
def test_a_row_that_is_nested_too_deeply_is_named(tmp_path, form, depth):
    (tmp_path / "a.json").write_text(form.format('{"tree": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"))
    with pytest.raises(UserError, match=r"a.json, line 1: .*nested deeper than the limit of 100"):
        read(tmp_path / "a.json")


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet"])
def test_a_row_of_ten_thousand_long_messages_is_read(tmp_path, suffix):
    rows = [{"messages": [{"role": "user", "content": "word " * 200}] * 10_000}]
    assert read(write(tmp_path / f"a.{suffix}", rows)) == rows


def calling(**arguments):
    return {"messages": [{"role": "user"}, {"tool_calls": [{"function": {"arguments": arguments}}]}]}


def test_parquet_gives_the_rows_of_json_lines(tmp_path):
    rows = [
        calling(plant="fern", litres=2, at={"x": [1, None]}, share=1.0) | {"score": 1.0, "meta": {"a": 1}},
        calling(litres=0.5, at={"y": 2}, share=3.0, animal="goat") | {"score": 0.5, "meta": {"b": "2"}},
    ]
    assert json.dumps(read(write(tmp_path / "a.parquet", rows))) == json.dumps(rows)


@pytest.mark.parametrize(
    ("first", "second", "read_as"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1, "b": 2}),
        ({"x": 2.5}, {"x": 2.0}, {"x": 2}),
        ({"x": 3.0}, {"x": 2}, {"x": 2.0}),
    ],
)
def test_parquet_loses_the_order_of_keys_and_a_numbers_type_unless_they_are_json_text(tmp_path, first, second, read_as):
    rows = [calling(**first), calling(**second)]
    assert json.dumps(read(write(tmp_path / "a.parquet", rows))[1]) == json.dumps(calling(**read_as))
    spelled = [{name: json.dumps(value) for name, value in row.items()} for row in rows]
    assert read(write(tmp_path / "b.parquet", spelled)) == spelled


def test_parquets_maps_and_json_are_objects(tmp_path):
    numbers = pyarrow.map_(pyarrow.string(), pyarrow.float32())
    schema = pyarrow.schema({"calls": pyarrow.list_(pyarrow.struct({"arguments": numbers}))})
    rows = [{"calls": [{"arguments": {"b": 0.1, "a": 2.5}}]}, {"calls": [{"arguments": {}}, {}]}]
    assert read(write(tmp_path / "a.parquet", rows, schema)) == rows
    tools = pyarrow.ListArray.from_arrays([0, 1], pyarrow.array(['{"name": "add"}'], pyarrow.json_()))
    pyarrow.parquet.write_table(pyarrow.table({"tools": tools}), tmp_path / "b.parquet")
    assert read(tmp_path / "b.parquet") == [{"tools": [{"name": "add"}]}]


def test_a_hub_data_set_loses_its_filled_in_nulls_too(monkeypatch):
    import datasets

    rows = [calling(plant="fern"), calling(animal="goat")]
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset(pyarrow.Table.from_pylist(rows)))
    assert read("owner/calls") == rows


def test_rows_that_pandas_left_empty_are_passed_over(tmp_path):
    rows = [{"prompt": "q", "answer": 1.5}, {"prompt": "", "answer": float("nan")}]
    schema = pyarrow.schema({"prompt": pyarrow.dictionary(pyarrow.int32(), pyarrow.string()), "answer": "float64"})
    assert read(write(tmp_path / "a.parquet", rows, schema)) == read(write(tmp_path / "a.json", rows)) == rows[:1]


def test_a_column_can_come_from_its_own_field(tmp_path):
    nested = write(tmp_path / "a.jsonl", [{"chosen": {"text": "Eight.", "votes": 5}}])
    flat = write(tmp_path / "b.jsonl", [{"chosen": "Ten."}])
    config = DataConfig(train=(str(nested), str(flat)), columns=("chosen=chosen.text", "votes=chosen.votes"))
    rows, _ = open_train_and_eval(config)
    assert [(row.get("chosen"), row.get("votes")) for row in rows] == [("Eight.", 5), ("Ten.", None)]


def test_long_rows_come_in_smaller_batches():
    rows = tiny.as_rows([{"prompt": "x" * 2**20}] * 9 + [{"prompt": "x"}] * 20)
    assert list(map(len, rows.batches(10))) == [4, 4, 10, 10, 1]
