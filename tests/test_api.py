import dataclasses
import functools
import shutil
import subprocess
import sys
import threading

import pytest
import torch

import minirl
from minirl import recipe as recipes
from minirl.utils.python_objects import PythonObject
from tests import tiny


def test_every_public_name_is_there_and_the_settings_need_no_torch():
    assert all(getattr(minirl, name).__name__ == name for name in minirl.__all__)
    program = (
        "import minirl, minirl.cli, sys; minirl.configure('quickstart'); minirl.train; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tiny.ROOT).returncode == 0


def test_settings_are_read_as_flags_are(recipe, tmp_path):
    config = minirl.configure(recipe, {"algorithm": "ppo", "optim.lr": 1, "data.eval": tmp_path / "a.csv"})
    assert config == recipes.parse([str(recipe), "--algorithm=ppo", "--optim.lr=1", f"--data.eval={tmp_path}/a.csv"])
    for settings, message in [({"optim.rl": 1}, "Did you mean optim.lr"), ({"run.steps": "3"}, "a whole number")]:
        with pytest.raises(minirl.UserError, match=message):
            minirl.configure(settings=settings)


def test_a_run_from_a_config_is_the_commands(recipe, unbroken, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    config = minirl.configure(recipe, {"run.dir": tmp_path / "api"})
    tiny.Run(minirl.train(config).parent).assert_same(unbroken(), folder, exactly=True)
    with pytest.raises(minirl.UserError, match="the settings are all GRPO's"):
        minirl.train(dataclasses.replace(config, algorithm="ppo"))


def test_a_program_can_start_a_run_after_one_that_crashed(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    config = minirl.configure(recipe, {"run.dir": tmp_path / "api", "run.steps": 0})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("minirl.launch.run_loop", lambda *_: 1 / 0)
        minirl.train(config)
    assert minirl.train(config).exists()


def test_the_sampler_and_the_model_alone(folder, device):
    settings = {"model.path": folder, "rollout.group_size": 3, "rollout.max_new_tokens": 12, "rollout.temperature": 0.7}
    sampler, reference = minirl.Sampler(minirl.configure(settings=settings), device=device), tiny.load_reference(folder)
    episodes = sampler.sample(["w9", [{"role": "user", "content": "w10 w11"}]]) + sampler.sample(
        ["w12 w13 w14"], seed=1
    )
    expected = torch.cat([tiny.reference_logprobs(reference, x.prompt_ids, x.completion_ids, 0.7) for x in episodes])
    rounding = 1e-5 if device.type == "cpu" else 2e-2
    assert tiny.error([logprob for episode in episodes for logprob in episode.logprobs], expected) < rounding
    assert [episode.group for episode in episodes] == [0, 0, 0, 1, 1, 1, 0, 0, 0]
    assert (
        tiny.error(
            torch.cat(minirl.Model(folder, device=device, dtype=tiny.dtype_on(device))(episodes, temperature=0.7)),
            expected,
        )
        < rounding
    )

    model = minirl.Model(folder, device=device)
    (logprobs := torch.cat(model(episodes, temperature=0.7))).sum().backward()
    expected.sum().backward()
    assert tiny.error(logprobs, expected) < 1e-4
    assert tiny.error(model.module.model.norm.weight.grad, reference.model.norm.weight.grad) < 1e-3

    torch.optim.SGD(model.parameters(), lr=0.01).step()
    sampler.load(model)
    later = sampler.sample(["w9"])
    assert (
        tiny.error([x for episode in later for x in episode.logprobs], torch.cat(model(later, temperature=0.7)))
        < rounding
    )
    with pytest.raises(minirl.UserError, match=r"prompts\[1\]: .*empty"):
        sampler.sample(["w9", ""])
    with pytest.raises(minirl.UserError, match="a list of prompts"):
        sampler.sample("w9")


def test_an_episode_that_does_not_say_which_tokens_were_sampled_is_refused(folder):
    with pytest.raises(minirl.UserError, match="`sampled` needs"):
        minirl.Model(folder, device="cpu")([minirl.Episode(0, 0, [9], [10, 11], [True])])
    assert len(minirl.Model(folder, device="cpu")([minirl.Episode(0, 0, [9], [10, 11], [True, False])])[0]) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"loss.kl_coef": 0.1},
        {"algorithm": "distill", "model.teacher": "unread"},
        {"algorithm": "sft"},
        {"algorithm": "dapo", "rollout.group_size": 1},
    ],
)
def test_a_sampler_takes_the_config_of_any_run(folder, settings):
    config = minirl.configure(settings={"model.path": folder, "rollout.max_new_tokens": 3} | settings)
    episodes = minirl.Sampler(config, device="cpu").sample(["w9"])
    assert len(episodes) == config.rollout.group_size and all(episode.finish for episode in episodes)


NOTEBOOK = """
import functools, json, sys
import datasets, minirl

def share(completion_ids, completion, *, remainder):
    return sum(token % 2 == remainder for token in completion_ids) / len(completion_ids)

rows = [json.loads(line) for line in open("train.jsonl")]
held_out = datasets.Dataset.from_list([json.loads(line) for line in open("eval.jsonl")])
for steps in (2, 3):
    settings = {"run.dir": "notebook", "run.steps": steps, "loss.advantage": lambda rewards: minirl.z_score(rewards)}
    reward = functools.partial(share, remainder=0)
    minirl.train(minirl.configure("tiny.toml", settings), rewards=[reward], rows=rows, eval_rows=held_out)
"""


def test_a_notebook_trains_and_resumes_with_its_own_functions_and_rows(recipe, unbroken, folder, monkeypatch, capsys):
    monkeypatch.chdir(recipe.parent)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    exec(NOTEBOOK, {"__name__": "__main__"})  # its functions are in no file and no module
    run = tiny.Run(recipe.parent / "notebook")
    assert (
        tiny.error(run.change_from(folder), unbroken().change_from(folder)) < 1e-5 and "rewards/share" in run.steps[0]
    )
    assert "resuming from step 2" in capsys.readouterr().out
    with pytest.raises(minirl.UserError, match="<python>:rows was given by a Python program, and is not stored"):
        minirl.train(minirl.configure(run.path / "config.toml", {"run.steps": 4}))


def test_a_function_that_cannot_be_sent_is_refused(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    lock, config = threading.Lock(), minirl.configure(recipe, {"run.dir": tmp_path / "run"})
    with pytest.raises(minirl.UserError, match="<python>:lambda cannot be sent to the workers: cannot pickle"):
        minirl.train(config, rewards=lambda completion: lock.locked())


def test_a_sampler_takes_a_path_and_settings_for_each_call(folder, device):
    sampler = minirl.Sampler(folder, device=device)
    settings = {"group_size": 3, "max_new_tokens": 9, "temperature": 0.5, "top_p": 0.9, "stop": "w2"}
    episodes = sampler.sample(["w10", "w11 w12"], **settings)
    config = minirl.configure(settings={"model.path": folder} | {f"rollout.{key}": x for key, x in settings.items()})
    expected = minirl.Sampler(config, device=device).sample(["w10", "w11 w12"])
    assert [x.completion_ids for x in episodes] == [x.completion_ids for x in expected] and len(episodes) == 6
    assert any("w2" in sampler.text(episode).split()[-1] for episode in episodes if episode.length > 1)
    [greedy] = sampler.sample(["w10"], temperature=0, max_new_tokens=4)
    if device.type == "cpu":
        ids = tiny.load_reference(folder).generate(
            torch.tensor([greedy.prompt_ids]), max_new_tokens=4, do_sample=False, suppress_tokens=range(40, 48)
        )
        assert greedy.prompt_ids + greedy.completion_ids == ids[0].tolist()
    for wrong, cause in [({"top_p": 2}, "rollout.top_p is 2"), ({"max_new_tokens": 10**8}, "this sampler's KV cache")]:
        with pytest.raises(minirl.UserError, match=cause):
            sampler.sample(["w10"], **wrong)


def test_a_model_saves_itself_and_overwrites_nothing(folder, tmp_path):
    model = minirl.Model(shutil.copytree(folder, tmp_path / "source"), device="cpu")
    shutil.rmtree(tmp_path / "source")
    with torch.no_grad():
        model.module.model.norm.weight.add_(0.123)
    model.save(tmp_path / "saved")
    saved = dict(tiny.load_reference(tmp_path / "saved").named_parameters())
    torch.testing.assert_close(saved, dict(model.module.named_parameters()), rtol=0, atol=0)
    assert tiny.tokenizer_of(tmp_path / "saved").chat_template == tiny.TEMPLATE
    with pytest.raises(minirl.UserError, match="already exists"):
        model.save(tmp_path / "saved", dtype=torch.bfloat16)


def test_a_given_function_is_known_by_its_source_and_what_it_binds():
    def signed(sign):
        return lambda completion: sign * len(completion)

    functions = signed(1), signed(1), signed(-1), functools.partial(signed, 1), functools.partial(signed, sign=2)
    first, again, *others = (PythonObject.of(function).description() for function in functions)
    assert first == again and len({first, *others}) == 4
