"""The advice on files of rows, and on what a row holds."""

import io
import json

import pyarrow.parquet

from minirl.data.rows import ROLES
from minirl.utils.limits import MAX_COLUMNS
from tests.advice.cases import (
    CALL,
    CSV,
    LONG,
    PREVIEW,
    ROWS,
    SFT,
    SHORT,
    TEMPLATE,
    TOOLS_TEMPLATE,
    chat,
    each_change,
    rows,
)


def parquet(row):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), file)
    return file.getvalue()


def asking(*parts):
    return rows({"prompt": [{"role": "user", "content": list(parts)}]})


def calling(value):
    return rows({"conversations": [*chat("user"), {"from": "function_call", "value": value}]})


def with_calls(calls):
    return rows({"messages": [*chat("user"), CALL | {"tool_calls": calls}]})


def pair(question):
    sides = {side: [{"role": "user", "content": question}, *chat("assistant")] for side in ("chosen", "rejected")}
    sides["rejected"][-1]["content"] = "w8"
    return rows({"prompt": "w20 w21"} | sides)


WITH_TOOLS = {TEMPLATE: TOOLS_TEMPLATE}
SCHEMAS = [{"name": "add", "description": "Adds."}]
CASES = [
    (
        f"{PREVIEW} rows",
        {"rows/a.jsonl": '{"prompt": "w9"}'},
        "Give its files, or a pattern in quotes",
        [("rows", "rows/a.jsonl"), ("rows", "rows/*.jsonl")],
    ),
    (
        f"{PREVIEW} a.txt",
        {"a.txt": "prompt\nw9", "a.csv": "prompt\nw9", "a.tsv": "prompt\nw9", "a.parquet": parquet(SHORT)},
        "by their suffix: .csv, .tsv or .parquet",
        [("a.txt", "a.csv"), ("a.txt", "a.tsv"), ("a.txt", "a.parquet")],
    ),
    (ROWS, {"a.jsonl": '{"prompt": "é"}'.encode("latin-1")}, "as UTF-8", [{"a.jsonl": '{"prompt": "é"}'}]),
    (ROWS, rows({"prompt": "w9", "images": ["a.png"]}), "--data.columns images= to hide", ["--data.columns images="]),
    (ROWS, {"a.jsonl": '{"prompt":\n"w9"}'}, "one whole {...} object on each line", [rows(SHORT)]),
    (ROWS, {"a.jsonl": '[{"prompt": "w9"}]\n[]'}, "one array", [{"a.jsonl": '[{"prompt": "w9"}]'}]),
    (CSV, {"a.csv": "prompt,a;b\nw9,1"}, "Put them in quotes", [{"a.csv": '"prompt","a;b"\nw9,1'}]),
    (CSV, {"a.csv": "w9,w9\nw9,w8"}, "has to name the columns", [{"a.csv": "prompt,answer\nw9,w9\nw9,w8"}]),
    (CSV, {"a.csv": "Sums,May\nprompt,n\nw9,1"}, "Remove what stands above", [{"a.csv": "prompt,n\nw9,1"}]),
    (CSV, {"a.csv": "query,kind\nw9,text"}, "If line 1 names them", ["--data.columns prompt=query"]),
    (CSV, {"a.csv": "prompt:n\nw9:1"}, 'the line "sep=:" first', [{"a.csv": "sep=:\nprompt:n\nw9:1"}]),
    (CSV, {"a.csv": "my prompt\nw9"}, "If it is one name", ["--data.columns 'prompt=my prompt'"]),
    (
        ROWS,
        rows(SHORT) | {TEMPLATE: "{{ 'w9 ' * 10 ** 12 }}", "t.jinja": TOOLS_TEMPLATE},
        "Give another template as data.template",
        ["--data.template t.jinja"],
    ),
    (CSV, {"a.csv": "prompt,n\nw9, w8,1"}, "needs double quotes", [{"a.csv": 'prompt,n\n"w9, w8",1'}]),
    (CSV, {"a.csv": 'prompt\n"w9" w8'}, "written twice", [{"a.csv": 'prompt\n"""w9"" w8"'}]),
    (
        f"{PREVIEW} a.tsv",
        {"a.tsv": 'prompt\tn\n"w9\t1\nw8"\t2', "a.csv": 'prompt,n\n"""w9",1\n"w8""",2'},
        "Save the file as CSV or JSON Lines",
        [("a.tsv", "a.csv"), [rows({"prompt": '"w9'}, {"prompt": 'w8"'}), ("a.tsv", "a.jsonl")]],
    ),
    (ROWS, rows({"query": "w9"}), "--data.columns prompt=COLUMN", ["--data.columns prompt=query"]),
    (
        "preview own.toml --model.path model",
        rows({"q": "w9", "a": "w8"})
        | {"own.toml": 'algorithm = "sft"\ndata = {train = "a.jsonl", columns.prompt = "q"}'},
        "completion=COLUMN.\nThat flag replaces a recipe's data.columns",
        ["--data.columns completion=a --data.columns prompt=q"],
    ),
    (
        "preview own.toml --model.path model",
        rows({"q": "w9", "image": "a.png"}) | {"own.toml": 'data = {train = "a.jsonl", columns.prompt = "q"}'},
        "image= to hide it.\nThat flag replaces a recipe's data.columns",
        ["--data.columns image= prompt=q"],
    ),
    (ROWS, rows({"Prompt": "w9", "PROMPT": "w8"}), "Choose with data.columns", ["--data.columns prompt=PROMPT"]),
    (ROWS, rows({"prompt": str(chat("user"))}), "json.dumps", [rows({"prompt": json.dumps(chat("user"))})]),
    (
        SFT,
        rows({"messages": chat("bot", "user", "assistant")}),
        "Use system, user, assistant, tool.",
        [rows({"messages": chat(role, "user", "assistant")}) for role in ROLES],
    ),
    (
        f"{ROWS} --algorithm reward_model",
        rows({"query": "w9", "chosen": "w8", "rejected": "w10"}),
        "query, chosen, rejected. To use another column",
        ["--data.columns prompt=query"],
    ),
    (
        f"{ROWS} --data.eval-fraction 0.9",
        rows(SHORT, {"prompt": "w8"}),
        "Lower it, or add rows",
        ["--data.eval-fraction 0.5", rows(*({"prompt": f"w{number}"} for number in range(10, 20)))],
    ),
    (
        f"{ROWS} --data.max-prompt-tokens 5 --data.long-prompts refuse",
        rows(SHORT, LONG),
        'Set data.long_prompts = "drop", or raise that',
        ["--data.long-prompts drop", "--data.max-prompt-tokens 600"],
    ),
    (
        f"{ROWS} --data.max-prompt-tokens 5",
        rows({"prompt": "w9 w9"}),
        "Shorten them, or raise the limit",
        ["--data.max-prompt-tokens 6", rows(SHORT)],
    ),
    (SFT, rows(LONG), "context. Shorten those rows.", [rows(SHORT)]),
    (
        f"{ROWS} --rollout.max-new-tokens 20",
        rows(LONG),
        "rollout.max_new_tokens = 20 takes the rest of the model's context. Shorten those rows.",
        [rows(SHORT), "--rollout.max-new-tokens 2"],
    ),
    (
        SFT,
        rows(SHORT, LONG),
        "Shorten or remove those rows, or give --data.max-tokens 512",
        [rows(SHORT, SHORT), rows(SHORT), "--data.max-tokens 512"],
    ),
    (
        CSV,
        {"a.csv": "prompt\nquery,n\nw9,1"},
        "Nothing may stand above the names",
        [[{"a.csv": "query,n\nw9,1"}, "--data.columns prompt=query"]],
    ),
    (
        ROWS,
        rows(SHORT | dict.fromkeys(map(str, range(MAX_COLUMNS)), 1)),
        "Remove unused ones",
        [rows(SHORT)],
    ),
    (
        f"{ROWS} --data.columns contxt=",
        rows(SHORT | {"context": "w8"}),
        "Mend or remove that entry",
        [("contxt=", "context="), (" --data.columns contxt=", "")],
    ),
    (f"{ROWS} --data.columns prompt=qurey", rows({"query": "w9"}), "prompt=COLUMN", [("qurey", "query")]),
    (
        f"{ROWS} --algorithm reward_model",
        rows({"prompt": "w9", "chosen": "w8", "worse": "w10"}),
        "--data.columns rejected=COLUMN",
        ["--data.columns rejected=worse"],
    ),
    (
        f"{ROWS} --algorithm reward_model",
        pair("w21"),
        "Write it into both, or give --data.columns prompt=",
        [pair("w20 w21"), "--data.columns prompt="],
    ),
    (
        ROWS,
        rows(SHORT | {"system": [1]}),
        "must be text. If it is not for the model, give --data.columns system=",
        [rows(SHORT | {"system": "w8"}), "--data.columns system="],
    ),
    (
        ROWS,
        rows({"instruction": "w9", "history": [1]}),
        "a list of messages, or of pairs of text: a question and its answer. If it is not for the model, give",
        [
            rows({"instruction": "w9", "history": chat("user", "assistant")}),
            rows({"instruction": "w9", "history": [["w10", "w11"]]}),
            "--data.columns history=",
        ],
    ),
    (
        ROWS,
        rows(SHORT | {"tools": str(SCHEMAS)}) | WITH_TOOLS,
        "Write it as such a list, with json.dumps. If it is not for the model, give --data.columns tools=",
        [rows(SHORT | {"tools": json.dumps(SCHEMAS)}), "--data.columns tools="],
    ),
    (
        ROWS,
        rows({"prompt": [*chat("user"), CALL]}) | WITH_TOOLS,
        "Add its result, or remove it",
        [rows({"prompt": [*chat("user"), CALL, *chat("tool")]}), rows({"prompt": chat("user")})],
    ),
    (
        ROWS,
        asking("w9", {"type": "text", "body": "w8"}),
        'Remove it, or write it as {"type": "text", "text": ...}',
        [asking("w9"), asking("w9", {"type": "text", "text": "w8"})],
    ),
    (
        SFT,
        calling("add(1)") | WITH_TOOLS,
        'as JSON, as in {"name": ..., "arguments": {...}}',
        [calling('{"name": "add", "arguments": {"a": 1}}')],
    ),
    (
        ROWS,
        rows({"prompt": {"a": 1}}),
        "must be text or a list of messages",
        [rows(SHORT), rows({"prompt": chat("user")})],
    ),
    (ROWS, rows({"prompt": [{"role": "user"}]}), 'needs a "role" and a "content"', [rows({"prompt": chat("user")})]),
    *(
        (SFT, with_calls(calls) | WITH_TOOLS, advice, [with_calls(CALL["tool_calls"])])
        for calls, advice in [
            ("add", 'its "tool_calls" as a list of objects'),
            ([{"function": {"name": "add", "arguments": "a=1"}}], "the arguments of a call as a JSON object"),
        ]
    ),
    (
        f"{PREVIEW} t.py:f",
        {"t.py": "def f(): return {'train': [{'prompt': 'w9'}]}"},
        "must give a list of dicts",
        [{"t.py": "def f(): return [{'prompt': 'w9'}]"}],
    ),
]


@each_change(CASES)
def test_the_advice_works(follow, line, files, advice, change):
    assert follow(line, files, advice, change)


def test_a_row_that_seems_huge_is_read_once_its_quote_is_closed(follow, monkeypatch):
    monkeypatch.setattr("minirl.data.text_tables.MAX_ROW_BYTES", 100)
    left_open, closed = ({"a.csv": f"prompt\n{cell}\n" + "w9\n" * 50} for cell in ('"w8', '"w8"'))
    assert "51 prompts" in follow(CSV, left_open, "Is a quote left open?", closed)
