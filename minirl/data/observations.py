"""The tokens that an environment's reply adds to an episode.

The conversation is rendered with a mark in place of the sampled turn, and only what follows the mark is encoded.
So no sampled id can change, whatever the template does to earlier turns.
"""

import re
import uuid

from minirl.data.call_formats import ToolCall
from minirl.data.rows import ROLES, Messages, Row, followed_by, tools_in
from minirl.data.sandbox import OTHER_TEMPLATE
from minirl.data.tokenizer import Tokenizer
from minirl.data.tool_turns import calling, find_format, rounds, with_ids
from minirl.utils.errors import UserError

_PROBED_ROUNDS = 6
Roles = tuple[str, ...]


class Observations:
    """Encodes an environment's replies as the chat template writes them after a sampled turn."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.call_format = find_format(tokenizer)
        self._counts_turns: dict[Roles, bool] = {}  # for each kind of reply, whether its text depends on its place

    def ids(self, row: Row, prompt: Messages, turns: Messages, replies: Messages, is_closed: bool = True) -> list[int]:
        """Return the ids that follow the last of `turns`, up to where the assistant speaks again.

        Unless that turn `is_closed` by its end token, the template closes it. With no template, the replies go inline.
        """
        chat = self._tokenizer.chat
        if not chat.keeps_text:  # that is for rows, which may write their own markers
            replies = chat.traits.markers.as_text(replies)
            if not is_closed:
                return self._tokenizer.encode(["".join(reply["content"] for reply in replies)])[0]
        if (roles := _roles(replies)) not in self._counts_turns:
            self._counts_turns[roles] = self._probe(row, prompt, turns, replies)
        after = self._text(row, prompt, [*turns, *replies], whole=self._counts_turns[roles])
        end_ids = self._tokenizer.end_ids
        repeats_end = is_closed and after.lstrip().startswith(tuple(self._tokenizer.text([token]) for token in end_ids))
        [ids] = self._tokenizer.encode([after.lstrip() if repeats_end else after])
        return ids[1:] if repeats_end and ids[0] in end_ids else ids

    def _probe(self, row: Row, prompt: Messages, turns: Messages, replies: Messages) -> bool:
        """Refuse a template that leaves out such replies. Return whether it needs every earlier turn to write them."""
        marked = [reply | {"content": uuid.uuid4().hex} for reply in replies]
        text = self._text(row, prompt, [*turns, *marked], whole=True)
        for reply in marked:
            if reply["content"] not in text:
                raise row.error(_why_left_out(reply["role"]))
        many = [turns[-1], *marked] * _PROBED_ROUNDS
        try:
            return self._text(row, prompt, many, whole=True) != self._text(row, prompt, many, whole=False)
        except UserError:  # the template does not take this kind of reply several times in a row
            return True

    def _text(self, row: Row, prompt: Messages, turns: Messages, whole: bool) -> str:
        """Return what the template writes after the assistant's last turn."""
        *earlier, last = rounds(turns)
        if not whole:
            # Templates look back only at the previous message, or at whether they have met a role before.
            firsts = {_roles(turns[each.start : each.stop]): each for each in reversed(earlier)}
            earlier = sorted({*firsts.values(), *earlier[-1:]}, key=lambda each: each.start)
        mark = uuid.uuid4().hex  # which no reply can spell
        messages = [message for each in earlier for message in self._round(turns, each, "Text.")]
        last_round = self._round(turns, last, mark)
        try:
            tools = self._tokenizer.tools or tools_in(row)
            text = self._tokenizer.render(followed_by(prompt, messages + last_round), tools=tools)
        except UserError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise row.error(f"the chat template refuses the environment's reply: {error}") from None
        _, found, after = text.rpartition(mark)
        closing = re.match(
            self.call_format.closing if self.call_format and "tool_calls" in last_round[0] else "", after
        )
        if not found or not closing:
            raise row.error(
                f"the chat template leaves out the assistant's earlier turns. {OTHER_TEMPLATE.capitalize()}."
            )
        return after[closing.end() :]

    def _round(self, turns: Messages, positions: range, text: str) -> Messages:
        """Return a stand-in for a turn, and the replies to it. The stand-in has `text`, in calls if it got results."""
        replies = with_ids(turns[positions.start + 1 : positions.stop], positions.start + 1)
        results = [reply for reply in replies if reply["role"] == "tool"]
        if not results or not self.call_format or self.call_format.in_content:
            return [{"role": "assistant", "content": text}, *replies]
        results = results[: self.call_format.max_calls]
        calls = [ToolCall(result.get("name") or "tool", {"text": text}) for result in results]
        return [calling(calls, results), *replies]


def _roles(messages: Messages) -> Roles:
    return tuple(message["role"] for message in messages)


def _why_left_out(role: str) -> str:
    if role not in ROLES:
        others = [name for name in ROLES if name != "assistant"]  # an environment may not speak for the policy
        return f"the chat template leaves out the role {role!r}. Use {', '.join(others)}."
    if role == "tool":
        remedy = "Choose a model that was made for tools, or give its template as data.template."
        return f"the chat template leaves out a tool's result. {remedy}"
    return f"the chat template leaves out the environment's {role} message. {OTHER_TEMPLATE.capitalize()}."
