"""Turns a step's episodes into metrics, samples and plain words. Only one rank does this."""

import math
import reprlib
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

from minirl.config import RunConfig
from minirl.data.episode import Episode, by_group
from minirl.data.prompts import Prompt
from minirl.data.tokenizer import Tokenizer
from minirl.report.console import say, step_line
from minirl.report.run_folder import RunFolder
from minirl.rollout.rewards import Rewards

Metrics = dict[str, Any]


class Reporter:
    def __init__(self, folder: RunFolder, config: RunConfig, tokenizer: Tokenizer, rewards: Rewards) -> None:
        self._folder, self._config, self._tokenizer, self._rewards = folder, config, tokenizer, rewards
        self._failures_shown: set[str] = set()
        self._notes: list[str] = []

    def log_episodes(self, step: int, prompts: Sequence[Prompt], episodes: Sequence[Episode]) -> None:
        """What there is to say about them waits for the step's line."""
        self._folder.log_samples(self._sample(step, episode) for episode in episodes[: self._config.log_samples])
        self._notes = self._failure_notes(episodes) + self._learning_notes(step, prompts, episodes)

    def log_step(self, metrics: Metrics, held_out: Sequence[Episode]) -> None:
        if len(metrics) == 1:  # step 0, with no evaluation
            return
        self._folder.log_metrics(metrics)
        if metrics["step"] == self._config.steps:
            self._folder.flush()
        say(step_line(metrics["step"], self._config.steps, metrics))
        if not math.isfinite(metrics.get("grad_norm", 0)):
            self._notes.append("The gradient was not finite, so all ranks skipped this update.")
        elif metrics.get("grad_norm") == 0 and metrics["flat_fraction"] < 1:
            self._notes.append("Nothing to learn from: the gradient is 0. Does loss.truncated drop every episode?")
        for note in self._notes + self._failure_notes(held_out):
            say(textwrap.indent(note, "  "))
        self._notes = []

    def _sample(self, step: int, episode: Episode) -> dict[str, Any]:
        return {
            "step": step,
            "group": episode.group,
            "prompt": self._tokenizer.text(episode.prompt_ids),
            "completion": self._tokenizer.completion_text(episode.completion_ids),
            "reward": episode.reward,
            "advantage": episode.advantage,
            "finish": episode.finish,
            "prompt_ids": episode.prompt_ids,
            "completion_ids": episode.completion_ids,
            "logprobs": episode.logprobs,
        }

    def _failure_notes(self, episodes: Sequence[Episode]) -> list[str]:
        notes = []
        for name in dict.fromkeys(self._rewards.names):
            if reasons := [episode.failures[name] for episode in episodes if name in episode.failures]:
                notes.append(f"{name} failed on {len(reasons)} of {len(episodes)} episodes, which are left out.")
                if name not in self._failures_shown:
                    self._failures_shown.add(name)
                    notes.append(f"Its first failure:\n{reasons[0]}")
        return notes

    def _learning_notes(self, step: int, prompts: Sequence[Prompt], episodes: Sequence[Episode]) -> list[str]:
        notes = []
        if all(episode.reward is None for episode in episodes):
            notes.append("Nothing to learn from: no episode has a reward. The functions failed or gave None.")
        elif not any(episode.advantage for episode in episodes):
            notes.append("Nothing to learn from: every group is flat, with the same reward for all its completions.")
        if step == 1 and not any(episode.reward for episode in episodes):
            notes.append("Every reward is 0 or missing. Check the functions against what they were given:")
            brief = reprlib.Repr()
            brief.maxstring, brief.maxlist = 2000, 12
            for function, name in enumerate(self._rewards.names):
                arguments = self._rewards.arguments(function, episodes[:1], prompts[0])
                notes.append("\n".join([name, *(f"  {key} = {brief.repr(value)}" for key, value in arguments.items())]))
        return notes


def summarise_held_out(episodes: Sequence[Episode]) -> Metrics:
    summary = summarise(episodes)
    return {f"eval_{name}": summary[name] for name in ("reward", "completion_length", "reward_failures")}


def summarise(episodes: Sequence[Episode]) -> Metrics:
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    tokens = sum(len(episode.logprobs) for episode in episodes)
    return {
        "reward": statistics.mean(rewards) if rewards else None,
        "entropy": sum(episode.entropy for episode in episodes) / tokens,
        "completion_tokens": tokens,
        "completion_length": tokens / len(episodes),
        "truncated_fraction": statistics.fmean(episode.finish == "length" for episode in episodes),
        "flat_fraction": statistics.fmean(not any(e.advantage for e in group) for group in by_group(episodes)),
        "reward_failures": sum(bool(episode.failures) for episode in episodes),
    }
