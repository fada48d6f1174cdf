"""The advice on files of rows, and on what a row holds."""

import json

from tests.advice.cases import CSV, LONG, PREVIEW, ROWS, SFT, SHORT, TEMPLATE, TOOLS_TEMPLATE, chat, each_change, rows

CASES = [
    (f"{PREVIEW} rows", {"rows/a.jsonl": '{"prompt": "w9"}'}, "a pattern in quotes", [("rows", "rows/*.jsonl")]),
    (f"{PREVIEW} a.txt", {"a.txt": "prompt\nw9", "a.csv": "prompt\nw9"}, "by their suffix", [("a.txt", "a.csv")]),
    (ROWS, {"a.jsonl": '{"prompt": "é"}'.encode("latin-1")}, "as UTF-8", [{"a.jsonl": '{"prompt": "é"}'}]),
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
        "Save the file as CSV",
        [("a.tsv", "a.csv")],
    ),
    (ROWS, rows({"query": "w9"}), "--data.columns prompt=COLUMN", ["--data.columns prompt=query"]),
    (
        "preview own.toml --model.path model",
        rows({"q": "w9", "a": "w8"})
        | {"own.toml": 'algorithm = "sft"\ndata = {train = "a.jsonl", columns.prompt = "q"}'},
        "completion=COLUMN. That replaces a recipe's entries",
        ["--data.columns completion=a --data.columns prompt=q"],
    ),
    (ROWS, rows({"Prompt": "w9", "PROMPT": "w8"}), "Choose with data.columns", ["--data.columns prompt=PROMPT"]),
    (ROWS, rows({"prompt": str(chat("user"))}), "json.dumps", [rows({"prompt": json.dumps(chat("user"))})]),
    (SFT, rows({"messages": chat("user", "bot")}), "Use system, user", [rows({"messages": chat("user", "assistant")})]),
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
    (f"{ROWS} --data.max-prompt-tokens 2", rows(SHORT), "raise the limit", ["--data.max-prompt-tokens 5"]),
    (SFT, rows(LONG), "context. Shorten those rows.", [rows(SHORT)]),
    (
        f"{ROWS} --rollout.max-new-tokens 20",
        rows(LONG),
        "rollout.max_new_tokens = 20 takes the rest of the model's context. Shorten those rows.",
        [rows(SHORT), "--rollout.max-new-tokens 2"],
    ),
    (SFT, rows(SHORT, LONG), "Shorten or remove those rows", [rows(SHORT, SHORT), rows(SHORT)]),
]


@each_change(CASES)
def test_the_advice_works(follow, line, files, advice, change):
    assert follow(line, files, advice, change)
