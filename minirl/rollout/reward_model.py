"""Episodes as a reward model reads them: as text, in its own chat template and its own tokens.

The model itself is sharded, so `rl.with_model_rewards` runs it after the exchange.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from minirl.data.prompts import Prompt
from minirl.data.rows import Messages
from minirl.data.tokenizer import Tokenizer
from minirl.data.tool_turns import CallTranslator
from minirl.episode import REWARD_MODEL, Episode, EpisodeInfo, Ragged, Sequences
from minirl.functions.arguments import completion_messages
from minirl.functions.calls import Failure, RewardResult, check_weighted
from minirl.model.architecture import Architecture
from minirl.model.weights import ScalarHead
from minirl.utils.errors import UserError


class RewardModelReader:
    def __init__(
        self,
        model_config: Architecture,
        head: ScalarHead,
        tokenizer: Tokenizer,
        policy_tokenizer: Tokenizer,
        weight: float,
    ) -> None:
        self._model_config, self._head, self._weight = model_config, head, weight
        self._tokenizer, self._policy_tokenizer = tokenizer, policy_tokenizer
        self._translator = CallTranslator(policy_tokenizer, tokenizer)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse prompts that its template does not take. The policy's may take more, such as a system message."""
        try:
            self._tokenizer.use_for_rewards()
            for prompt in prompts:
                self._text(prompt, [{"role": "assistant", "content": "An answer."}])
        except UserError as error:
            raise UserError(f"{REWARD_MODEL}: {error}") from None

    def encode(self, episodes: Sequence[Episode], prompts: Mapping[int, Prompt]) -> list[np.ndarray | Failure]:
        """Return each episode's conversation in the reward model's tokens, or why the model cannot read it."""
        texts = [self._text_or_failure(episode, prompts[episode.group].as_seen_in(episode)) for episode in episodes]
        encoded = iter(self._tokenizer.encode([text for text in texts if isinstance(text, str)]))
        return [self._checked(next(encoded)) if isinstance(text, str) else text for text in texts]

    def inputs(
        self, infos: Sequence[EpisodeInfo], encoded: Sequence[np.ndarray | Failure]
    ) -> tuple[Sequences, list[int], list[EpisodeInfo]]:
        """Return what the model has to score, the rows that this stands for, and the episodes with any new failures."""
        groups: dict[int, dict[int, np.ndarray]] = {}
        infos = list(infos)
        for row, ids in enumerate(encoded):
            if isinstance(ids, Failure):
                infos[row] = infos[row].failed(REWARD_MODEL, ids.reason)
            elif not infos[row].failures:
                groups.setdefault(infos[row].group, {})[row] = ids
        sequences = Sequences.scored_at_end(list(group.values()) for group in groups.values())
        return sequences, [row for group in groups.values() for row in group], infos

    def add_scores(self, infos: Sequence[EpisodeInfo], rows: Sequence[int], scores: Ragged) -> list[EpisodeInfo]:
        """Return the episodes, with the model's score added to the reward of each of the `rows`."""
        infos = list(infos)
        for row, score in zip(rows, scores.values.tolist(), strict=True):
            info = infos[row]
            if isinstance(checked := check_weighted(RewardResult(score), self._weight), Failure):
                infos[row] = info.failed(REWARD_MODEL, checked.reason)
            else:
                reward = (info.reward or 0.0) + self._weight * score
                infos[row] = replace(info, reward=reward, scores=info.scores | {REWARD_MODEL: score})
        return infos

    def _checked(self, ids: list[int]) -> np.ndarray | Failure:
        vocab_size = self._model_config.vocab_size
        if max(ids) >= vocab_size:
            return Failure(f"It has the token id {max(ids)}, but vocab_size is {vocab_size}.")
        return np.array(self._up_to_scored_token(ids), np.int32)

    def _up_to_scored_token(self, ids: list[int]) -> list[int]:
        """Cut the ids after the token at which the trainers of this kind of head read its score."""
        if self._head == "sequence_classifier":
            return self._tokenizer.up_to_scored_token(ids)
        if self._head == "value_head":
            # LLaMA-Factory's PPO reads the sampled end token, even if that also pads. ChatML writes a newline after it.
            for last in reversed(range(len(ids))):
                if ids[last] in self._tokenizer.special_ids:
                    return ids[: last + 1]
                if self._tokenizer.text(ids[last : last + 1]).strip():
                    break
        return ids

    def _text_or_failure(self, episode: Episode, prompt: Prompt) -> str | Failure:
        try:
            return self._text(prompt, completion_messages(episode, self._policy_tokenizer))
        except UserError as error:  # Mistral's templates refuse an empty answer, and no completion may stop a run
            return Failure(str(error))

    def _text(self, prompt: Prompt, said: Messages) -> str:
        messages = self._translator.conversation(prompt.messages, said, self._policy_tokenizer.tools)
        return self._tokenizer.render_row(prompt.row, messages, finished=True)
