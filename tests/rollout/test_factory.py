"""Environments that are classes: an instance for each episode, from `reset` to `close`."""

import contextlib
import itertools
import json
import os
import signal
import textwrap
from collections import Counter

import datasets
import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from minirl.cli import main
from minirl.functions.calls import Call, WorkerConfig
from minirl.functions.factory import ANSWER, CLOSE, RESET, Factory
from minirl.functions.instances import Instances
from minirl.sampler.runner import Runner
from tests import jobs, tiny
from tests.data import real_templates
from tests.rollout.test_environment import assert_logprobs_are_transformers, parts_of

# Each call is noted in events.jsonl.
WORLD = """
import asyncio, json, os, pathlib, subprocess, time, uuid

class World:
    def _note(self, event, **more):
        with open(pathlib.Path(__file__).with_name("events.jsonl"), "a") as file:
            file.write(json.dumps({"event": event, "id": self._id, "pid": os.getpid(), **more}) + "\\n")

    def reset(self, kind, seed):
        self._id, self._kind, self._said = uuid.uuid4().hex, kind, []
        self._note("reset", seed=seed)
        return f" w{10 + seed % 30}"

    def step(self, completion, log_metric):
        self._said.append(completion)
        log_metric("turns", len(self._said))
        return {"messages": "w9 w10" if len(self._said) < 3 else None, "reward": len(completion) % 3}

    def get_reward(self):
        return 10 * len(self._said)

    def close(self):
        self._note("close")

class Faulty(World):
    def reset(self, kind, seed):
        observation = super().reset(kind, seed)
        self._child = subprocess.Popen(["sleep", "300"], start_new_session=True)
        assert kind != "none", "no reset"
        return observation

    def step(self, completion, log_metric):
        assert not completion.endswith("w20"), "no step"
        if completion.endswith(("w24", "w26")) and len(self._said) == 1:
            self._note("fault")
            os._exit(1) if completion.endswith("w24") else time.sleep(300)
        return super().step(completion, log_metric)

class AsyncFaulty(Faulty):
    def reset(self, kind, seed):
        asyncio.run(asyncio.sleep(0))  # as a client does that hides its event loop
        return super().reset(kind, seed)

    async def step(self, completion, log_metric):
        await asyncio.sleep(0.01)
        return super().step(completion, log_metric)

    async def close(self):
        super().close()

def said(environments, completions):
    [environment], [completion] = environments, completions
    assert environment._said[-1] == completion
    return [len(environment._said[0])]
"""
SHORT_TURNS = ["--rollout.stop", "w2", "--rollout.max-new-tokens", "30", "--data.eval", "--reward.functions"]


@pytest.fixture
def world(tmp_path):
    (tmp_path / "world.py").write_text(WORLD)

    def flags(name="World", workers=2):
        return [*SHORT_TURNS, f"--environment.factory={tmp_path}/world.py:{name}", f"--environment.workers={workers}"]

    def take_events():
        events = list(map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines()))
        (tmp_path / "events.jsonl").unlink()
        return events

    flags.take_events = take_events
    return flags


def unclosed(events):
    counts = Counter((event["id"], event["event"]) for event in events)
    assert set(counts.values()) == {1}
    return [event for event in events if event["event"] == "reset" and (event["id"], "close") not in counts]


def most_live(events):
    return max(itertools.accumulate(1 if event["event"] == "reset" else -1 for event in events))


def test_an_instance_lives_from_reset_to_close_and_gives_the_first_observation(train, world, folder, tmp_path, device):
    run = train(*world(), "--reward.functions", f"{tmp_path}/world.py:said", "--run.steps", 2, device=device)
    events = world.take_events()
    assert not unclosed(events) and len(events) == 2 * len(run.samples) and most_live(events) == 12
    seeds = Counter(event["seed"] for event in events if "seed" in event)
    assert list(seeds.values()) == [3] * 8
    assert {x["prompt"].split()[-3] for x in run.samples} == {f"w{10 + seed % 30}" for seed in seeds}
    for sample in run.samples:
        said = [message["content"] for message in sample["turns"][::2]]
        assert sample["turn_rewards"] == [len(text) % 3 for text in said]
        own = sum(sample["turn_rewards"]) + 10 * len(said)
        assert sample["rewards"] == {"environment": own, "environment/turns": len(said), "said": len(said[0])}
        assert sample["reward"] == own + len(said[0])
    assert {sample["finish"] for sample in run.samples} == {"stop", "length"}
    assert_logprobs_are_transformers(run, folder, 1e-5 if device.type == "cpu" else 3e-2)


def test_only_episodes_with_equal_first_observations_share_their_prompt(train, world, folder, tmp_path, monkeypatch):
    with (tmp_path / "world.py").open("a") as file:
        file.write("\nclass Uneven(World):\n    calls = []\n    def reset(self, kind, seed):\n")
        file.write("        super().reset(kind, seed), self.calls.append(1)\n")
        file.write("        return ' w11 w12' if len(self.calls) % 3 else None\n")
    prefills, prefill = [], Runner.prefill
    monkeypatch.setattr(Runner, "prefill", lambda self, chunks, _: prefills.extend(chunks) or prefill(self, chunks))
    run = train(*world("Uneven", workers=1), "--run.steps", 1)
    first_turns = [chunk for chunk in prefills if chunk.first_position == 0]
    assert sorted(len(chunk.owners) for chunk in first_turns) == [1] * 4 + [2] * 4
    assert_logprobs_are_transformers(run, folder)
    assert run.steps[0]["logprob_gap"] < 1e-5  # so the trainer gave each episode its own prompt, too


def test_concurrency_bounds_the_live_instances_and_changes_no_sample(train, world, folder):
    bounded = train(*world(), "--environment.concurrency", 2, "--run.steps", 1)
    assert most_live(world.take_events()) == 2
    bounded.assert_same(train(*world(), "--run.steps", 1, name="free"), folder)


def test_a_turn_is_cut_off_at_its_own_limit_and_still_judged(train, world):
    run = train(*world(), "--environment.max-turn-tokens", 3, "--run.steps", 1)
    for sample in run.samples:
        *earlier, last = parts_of(sample)[::2]
        assert all(len(turn) <= 3 for turn in [*earlier, last]) and len(sample["turn_rewards"]) == len(earlier) + 1
        is_cut = last[-1] != tiny.END and "w2" not in tiny.WORDS[last[-1]]
        assert (sample["finish"] == "length") == is_cut and (not is_cut or len(last) == 3)
    assert any(sample["finish"] == "length" and len(sample["turns"]) > 1 for sample in run.samples)


FAULTY = ["--environment.timeout-seconds", "2", "--rollout.prompts-per-step", "8", "--run.steps", "1"]


@pytest.mark.parametrize("name", ["Faulty", "AsyncFaulty"])
def test_only_the_episode_at_fault_fails_whatever_the_workers_and_ranks(train, world, recipe, folder, tmp_path, name):
    run, events = train(*world(name, workers=1), *FAULTY), world.take_events()
    causes = Counter()
    for sample in run.samples:
        said, failure = [message["content"] for message in sample["turns"][::2]], sample.get("failures")
        cause = {"w24": "died", "w26": "timed out"}.get(said[1][-3:]) if said[1:] else None
        cause = "no step" if said[-1].endswith("w20") else cause
        cause = "no reset" if failure and "no reset" in failure["environment"] else cause
        assert cause in failure["environment"] if cause else not failure
        causes[cause] += 1
    assert causes.keys() == {None, "no reset", "no step", "died", "timed out"} and causes["no reset"] % 3 == 0
    lost_workers = {event["pid"] for event in events if event["event"] == "fault"}
    assert {event["pid"] for event in unclosed(events)} == lost_workers

    if name == "Faulty":
        job = jobs.torchrun(3, "train.py", recipe, *world(name, workers=4), *FAULTY, "--run.dir", tmp_path / "other")
        assert job.code == 0, job.output
        other = tiny.Run(tmp_path / "other")
    else:
        other = train(*world(name, workers=4), *FAULTY, name="other")
    for each in (run, other):
        each.samples = [sample | {"failures": bool(sample.get("failures"))} for sample in each.samples]
    other.assert_same(run, folder)


def test_a_stop_closes_every_instance_and_leaves_no_process(world, recipe, tmp_path):
    with (tmp_path / "world.py").open("a") as file:
        file.write("\nclass Slow(World):\n    def step(self, completion, log_metric):\n")
        file.write("        subprocess.Popen(['sleep', '300'], start_new_session=True), time.sleep(0.2)\n")
        file.write("        self._said or self._note('step')\n        return super().step(completion, log_metric)\n")
    with jobs.start(2, "train.py", recipe, *world("Slow"), "--run.dir", tmp_path / "run") as job:
        jobs.wait_until(lambda: (path := tmp_path / "events.jsonl").exists() and "step" in path.read_text())
        os.kill(job.process.pid, signal.SIGTERM)
        job.wait()  # this also waits until none of its processes is left
    events = world.take_events()
    assert not unclosed(events) and not tiny.Run(tmp_path / "run").steps


def test_a_partial_rollout_keeps_its_instance_until_a_resume(train, world, recipe, folder, tmp_path):
    flags = *world(), "--rollout.extra-groups", 6, "--run.steps", 4, "--run.save-every", 1, "--run.keep-checkpoints", 9
    job = jobs.torchrun(2, "train.py", recipe, *flags, "--system.decode-batch", 6, "--run.dir", tmp_path / "run")
    assert job.code == 0, job.output
    run, events = tiny.Run(tmp_path / "run"), world.take_events()
    assert not unclosed(events) and len(events) == 2 * len(run.samples) == 2 * 48
    assert any(step["staleness"] for step in run.steps)

    checkpoint = run.path / "checkpoints/step-000002"
    assert any(not episode["finish"] and episode["turns"] for episode in tiny.partial_rollouts(checkpoint))
    branch = train(*flags, "--run.resume-from", checkpoint, name="branch")
    assert not unclosed(world.take_events()) and len(branch.samples) == 24
    for sample in run.samples + branch.samples:  # an instance has seen all of its episode's turns, and no others
        assert sample["rewards"]["environment/turns"] == len(sample["turn_rewards"]) == len(sample["turns"][::2])


COUNTER = '''
class Counter:
    def reset(self, **row) -> str:
        self.count, self.target = 0, row["target"]
        return f" Reach {self.target}."

    def increment(self, step: int) -> int:
        """Add to the counter.

        Args:
            step: How much to add.

        Returns:
            The new count.
        """
        self.count += step
        return self.count

    async def clear(self) -> str:
        """Set the counter to 0."""
        self.count = 0
        return "Done."

    def get_reward(self) -> float:
        return float(self.count == self.target)
'''


def test_a_class_for_trl_runs_unchanged_and_gets_the_same_prompt(train, tmp_path, monkeypatch):
    model = tiny.write_model(tmp_path / "model", vocab_size=300, max_position_embeddings=4096, hidden_size=16)
    ours, tokenizer = real_templates.write(model, "qwen3")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))
    (tmp_path / "counter.py").write_text(COUNTER)
    rows = [{"prompt": [{"role": "user", "content": "Count."}], "target": 5}]
    tiny.write_rows(tmp_path / "rows.jsonl", rows)

    turns = ['<tool_call>\n{"name": "increment", "arguments": {"step": 5}}\n</tool_call>', "Done."]
    script = {}

    def scripted(self, episode, *_):
        ids = ours.encode([turns[episode.turns_taken]])[0] + ours.end_ids[:1]
        script[episode.turns_taken], episode.finish = ids, "stop"
        for name, values in [("completion_ids", ids), ("sampled", [True]), ("logprobs", [-1.0]), ("entropies", [1.0])]:
            getattr(episode, name).extend(values * (len(ids) // len(values)))

    monkeypatch.setattr("minirl.sampler.scheduler.Scheduler._extend", scripted)
    flags = (
        f"--model.path {model} --data.train {tmp_path}/rows.jsonl --environment.factory {tmp_path}/counter.py:Counter"
    )
    flags += " --rollout.prompts-per-step 1 --rollout.group-size 2 --rollout.max-new-tokens 200 --run.steps 1"
    sample, _ = train(*flags.split(), "--data.eval", "--reward.functions", "--environment.workers", 1).samples

    exec(COUNTER, names := {})
    settings = dict(num_generations=2, per_device_train_batch_size=2, max_completion_length=200, max_steps=1)
    trainer = GRPOTrainer(
        tiny.load_reference(model),
        args=GRPOConfig(tmp_path / "trl", **settings, use_cpu=True, bf16=False, report_to="none", save_strategy="no"),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        environment_factory=names["Counter"],
    )
    prompts = []

    def generate(input_ids, **_):
        prompts.append(input_ids[0].tolist())
        return torch.cat([input_ids, torch.tensor([script[len(prompts) - 1]] * len(input_ids))], dim=1)

    monkeypatch.setattr(trainer.model, "generate", generate)
    trainer.train()
    assert prompts[0] == sample["prompt_ids"] and "Count. Reach 5." in sample["prompt"]
    assert trainer.state.log_history[-1]["reward"] == sample["reward"] == 1


@pytest.mark.parametrize(
    ("setting", "source", "cause", "mended"),
    [
        ("tools", "class C:\n    def reset(self): ...", "is a class. Give it as environment.factory", "factory"),
        ("factory", "class C: ...", "needs a method `reset`", None),
        ("factory", "class C:\n    def reset(self): ...", "Nothing gives a reward", None),
        ("factory", "class C:\n    def reset(self, kinds): ...", "needs `kinds`", None),
    ],
)
def test_a_class_that_cannot_work_is_refused_by_preview(recipe, tmp_path, capsys, setting, source, cause, mended):
    (tmp_path / "c.py").write_text(textwrap.dedent(source))
    with pytest.raises(SystemExit):
        main(["preview", str(recipe), f"--environment.{setting}", f"{tmp_path}/c.py:C", "--reward.functions"])
    assert cause in capsys.readouterr().err
    if mended:
        main(["preview", str(recipe), f"--environment.{mended}", f"{tmp_path}/c.py:C"])


def test_a_function_can_make_the_instances_and_a_long_observation_fails_with_the_limit(train, world, tmp_path):
    with (tmp_path / "world.py").open("a") as file:
        file.write("\nclass Long(World):\n    def reset(self, kind, seed):\n")
        file.write("        return super().reset(kind, seed) * (20 if kind == 'flat' else 1)\n")
        file.write("def make():\n    return Long()\n")
    run = train(*world("make"), "--data.max-prompt-tokens", 20, "--rollout.prompts-per-step", 10, "--run.steps", 1)
    failures = [sample["failures"]["environment"] for sample in run.samples if "failures" in sample]
    assert len(failures) == 6 and all("over data.max_prompt_tokens = 20" in failure for failure in failures)


def test_a_plain_method_uses_up_no_time_of_other_calls(train, world, tmp_path):
    with (tmp_path / "world.py").open("a") as file:
        file.write("\nclass Mixed(World):\n    async def step(self, completion):\n")
        file.write("        await asyncio.sleep(0.05 * (len(completion) % 5))\n")
        file.write("    def get_reward(self):\n        time.sleep(0.3)\n        return 1\n")
    run = train(*world("Mixed", workers=1), "--environment.timeout-seconds", 2, "--run.steps", 1)
    events = world.take_events()
    assert [sample["reward"] for sample in run.samples] == [1] * 12 and len(events) == 24 and not unclosed(events)


def test_a_close_that_needs_an_argument_is_a_tool():
    class Desk:
        def reset(self): ...

        def close(self, ticket: int): ...

    factory = Factory(["Desk"], Desk, [], wait_for=None)
    assert [tool["function"]["name"] for tool in factory.signatures[ANSWER].tools] == ["close"]
    factory.functions[RESET](1)
    assert factory.functions[CLOSE](1) is None


BOTH = """
import asyncio, signal

class Both:
    def reset(self):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as math-verify does, which only the main thread may

    def plain(self) -> str:
        self.reset()
        return asyncio.run(self.waiting(0))

    async def waiting(self, seconds: int) -> str:
        return await asyncio.sleep(seconds + 0.01, "done")
"""


def test_plain_methods_have_the_main_thread_and_an_async_timeout_costs_no_other_instance(tmp_path):
    (tmp_path / "both.py").write_text(BOTH)
    config = WorkerConfig("environment.factory", (f"{tmp_path}/both.py:Both",), 2, 100)
    with contextlib.closing(Instances(config, count=1, concurrency=4)) as instances:

        def call(key, function, **arguments):
            return instances.submit(Call(function, arguments, key=key)).result()

        for key in (1, 2):
            instances.open(key, is_suspect=False)
            assert call(key, RESET) == ""
        assert call(1, ANSWER, calls=[("waiting", {"seconds": 99})]) == config.timed_out
        for calls in ([("plain", {})], [("waiting", {"seconds": 0})], [("plain", {}), ("waiting", {"seconds": 0})]):
            assert [message["content"] for message in call(2, ANSWER, calls=calls).messages] == ["done"] * len(calls)
        worker = instances._live[1].host.worker
        instances.close_now([1])
        assert worker.alive
        instances.close_now([2])
        assert not worker.alive


@pytest.mark.parametrize("gives_reward", [True, False])
def test_pass_rates_go_by_the_class_or_by_the_function_beside_it(train, tmp_path, gives_reward):
    source = "class C:\n    def reset(self): ...\n" + "    def get_reward(self):\n        return 1\n" * gives_reward
    (tmp_path / "c.py").write_text(source + "def f(completion):\n    return 1\n")
    flags = f"--environment.factory {tmp_path}/c.py:C --environment.workers 1 --run.steps 0 --reward.functions".split()
    assert train(*flags, *([] if gives_reward else [f"{tmp_path}/c.py:f"])).metrics[0]["eval_pass@1"] == 1
