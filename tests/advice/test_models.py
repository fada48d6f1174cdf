"""The advice on a model's files, its chat template and its role."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from minirl.config import DataConfig
from minirl.data.observations import Observations
from minirl.data.rows import ROLES, Row
from minirl.data.tokenizer import Tokenizer
from minirl.functions.in_process import imported
from minirl.utils.errors import UserError
from tests import tiny
from tests.advice.cases import (
    CALL,
    JUDGED,
    PLAN,
    ROWS,
    SFT,
    SHORT,
    TEMPLATE,
    TOOL,
    TOOLS_TEMPLATE,
    TRAIN,
    chat,
    each_change,
    only,
    rows,
    write,
)


def answering(**fields):
    return rows({"messages": [*chat("user"), {"role": "assistant", "content": "w9"} | fields]})


CASES = [
    (
        ROWS,
        rows(SHORT) | {TEMPLATE: None, "own.jinja": tiny.TEMPLATE},
        "Set data.template to a file with one, or to none",
        ["--data.template own.jinja", "--data.template none"],
    ),
    (
        ROWS,
        rows({"prompt": chat("customer", "user")}) | {TEMPLATE: only("!= 'customer'")},
        "Use system, user, assistant, tool.",
        [rows({"prompt": chat(role, "user")}) for role in ROLES],
    ),
    (
        SFT,
        rows({"messages": [*chat("user"), CALL]}) | {"own.jinja": TOOLS_TEMPLATE},
        "call of add. Give another template as data.template",
        ["--data.template own.jinja"],
    ),
    *(
        (
            f"{ROWS} --environment.tools t.py:f --environment.workers 1",
            rows(SHORT) | {"t.py": TOOL, TEMPLATE: template, "own.jinja": TOOLS_TEMPLATE},
            advice,
            ["--data.template own.jinja", *["--model.path {for_tools}"] * ("Choose a model" in advice)],
        )
        for template, advice in [
            (tiny.TEMPLATE, "does not tell the model of f. Choose a model"),
            (TOOLS_TEMPLATE.replace("tool_call>", "call>"), "Mistral's. Give one that does as data.template"),
            (only("!= 'tool'"), "a tool's result. Choose a model"),
            (only("!= 'assistant'"), "earlier turns. Give another template as data.template"),
        ]
    ),
    (
        ROWS,
        rows(SHORT)
        | {f"model/{name}.json": {"eos_token_id": None} for name in ("config", "generation_config")}
        | {"model/tokenizer_config.json": {"eos_token": None}},
        "Set eos_token_id in generation_config.json",
        [{"model/generation_config.json": {"eos_token_id": tiny.END}}],
    ),
    (f"{TRAIN} --algorithm ppo --critic.path {{foreign}}", {}, "Set critic.path to policy", ["--critic.path policy"]),
    (f"{TRAIN} --algorithm distill --model.teacher {{foreign}}", {}, "same family", ["--model.teacher model"]),
    (f"{TRAIN} --loss.kl-coef 1 --model.reference {{foreign}}", {}, "same family", ["--model.reference model"]),
    *(
        (
            command,
            files | {TEMPLATE: template, "own.jinja": TOOLS_TEMPLATE},
            advice,
            ["--data.template own.jinja", *more],
        )
        for command, files, template, advice, *more in [
            (
                ROWS,
                rows({"prompt": chat("system", "user")}),
                only("!= 'system'"),
                "Write its text into a message from the user, or give another template as data.template",
                rows({"prompt": "w10 w11"}),
            ),
            (
                ROWS,
                rows({"prompt": chat("user", "assistant", "user")}),
                only("!= 'assistant'"),
                "Remove that message, or give another template as data.template",
                rows({"prompt": chat("user", "user")}),
            ),
            (
                ROWS,
                rows(SHORT | {"tools": [{"name": "add", "description": "Adds."}]}),
                tiny.TEMPLATE,
                "Hide the column with --data.columns tools=, or give another template as data.template",
                "--data.columns tools=",
            ),
            (
                SFT,
                answering(tool_calls=CALL["tool_calls"]),
                TOOLS_TEMPLATE.replace("m.content", "m.content if not m.tool_calls"),
                "Remove that text, or give another template as data.template",
                answering(**CALL),
            ),
            (
                SFT,
                answering(tool_calls=[{"function": {"name": "add", "arguments": {"a": 1}}}]),
                TOOLS_TEMPLATE.replace("| tojson", ".name"),
                "the arguments in the call of add. Give another template as data.template",
            ),
            (
                SFT,
                answering(),
                TOOLS_TEMPLATE.replace("<end>", "{{ m.content | length }} <end>"),
                "no clear place for the assistant's message 2. Give another template as data.template",
            ),
        ]
    ),
    (
        SFT,
        answering(reasoning="w8"),
        "Write it at the start of the content, between <think> and </think>, or remove it",
        [answering(content="<think> w8 </think> w9"), answering()],
    ),
    (
        f"train --model.path model {tiny.supervised('sft', '.')} --run.steps 1",
        {"model/model.safetensors": None},
        "has no weights. It needs one of model.safetensors",
        [("path model", "path {other}")],
    ),
]


@each_change(CASES)
def test_the_advice_works(follow, line, files, advice, change):
    assert follow(line, files, advice, change)


@pytest.mark.parametrize(
    ("role", "template", "advice", "changes"),
    [
        (
            "judge",
            only("!= 'judge'"),
            "Use system, user, tool.",
            [{"role": role} for role in ("system", "user", "tool")],
        ),
        ("system", only("!= 'system'"), "system message. Give another template", [{"template": TOOLS_TEMPLATE}]),
    ],
    ids=["role", "template"],
)
def test_the_advice_on_an_environments_reply_works(folder, tmp_path, role, template, advice, changes):
    def reply(role=role, template=template):
        (tmp_path / "own.jinja").write_text(template)
        tokenizer = Tokenizer(folder)
        tokenizer.configure(DataConfig(template=str(tmp_path / "own.jinja")))
        replies = [{"role": role, "content": " w20"}]
        return tokenizer.text(Observations(tokenizer).ids(Row({}, "line 1"), chat("user"), chat("assistant"), replies))

    with pytest.raises(UserError, match=advice):
        reply()
    assert all("w20" in reply(**change) for change in changes)


def test_a_language_model_gives_way_to_any_of_the_three_kinds_of_reward_model(run, refusal):
    advice = "a sequence classifier, or a model with a value head, or train one from it"
    assert advice in refusal(f"{JUDGED} --reward.model model")
    value_head = {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}
    save_file(value_head, shutil.copytree("model", Path("valued")) / "value_head.safetensors")
    run(f"train --model.path model {tiny.supervised('reward_model', '.')} --run.steps 1 --run.dir trained")
    for number, path in enumerate(["{judge}", "valued", "trained/model"]):
        run(f"{JUDGED} --reward.model {path} --run.dir {number}")
        assert len({sample["rewards"]["reward.model"] for sample in tiny.Run(Path(str(number))).samples}) > 1


@pytest.mark.parametrize("written", [{"family": "llama"}, {"family": "gemma", "num_labels": 1, "head_dim": 16}])
def test_a_classifier_that_is_no_reward_model_serves_in_the_shipped_function(refusal, written):
    labels = {"id2label": dict(enumerate(["POSITIVE", "NEGATIVE"][: written.get("num_labels", 2)]))}
    tiny.write_model(Path("judge"), head="SequenceClassification", **written, **labels)
    advice = refusal(f"{PLAN} --reward.model judge").partition("can serve in reward.functions: see ")[2]
    example = (tiny.ROOT / advice.strip().removesuffix(".")).read_text()
    write({"r.py": re.sub(r'"distilbert/.*"', '"judge"', example)})
    with imported("reward.functions", "r.py:positive") as positive:
        assert 0 < positive("w9 w10") < 1


@pytest.mark.parametrize(
    ("flags", "advice", "mended"),
    [
        ("--algorithm ppo --critic.path", "Set critic.path to policy", "policy"),
        ("--algorithm distill --model.teacher", "Choose a teacher from the same family", "model"),
        ("--loss.kl-coef 1 --model.reference", "Choose a reference from the same family", "model"),
    ],
)
def test_the_advice_on_too_small_a_vocabulary_works(run, refusal, flags, advice, mended):
    write({shutil.copytree("model", Path("small")) / "config.json": {"vocab_size": 30}})
    assert re.search(f"vocab_size of 30.*{advice}", refusal(f"{JUDGED} {flags} small"))
    run(f"{JUDGED} {flags} {mended}")
    assert tiny.Run(Path("runs/tiny")).steps
