"""Finds the columns of a row that the model does not see, and refuses those that plainly belong to the prompt."""

import re
from collections.abc import Iterable

from minirl.data.cells import MessageText, texts_in
from minirl.data.rows import PROMPT_COLUMNS, PROMPT_PARTS, QUESTIONS, SYSTEMS, Messages, Row, tools_column

_MEDIA_COLUMNS = [f"{kind}{ending}" for kind in ("image", "video") for ending in ("", "s", "_url", "_path")]
_CONTAINER_NAME = re.compile(r"(?!.*(://|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|webm|mov)$))[a-z0-9][a-z0-9_./:@-]{,250}")


def refuse_lost_parts(row: Row, prompt: Messages) -> None:
    """Refuse a row with a column that belongs to the prompt by its name, and has text that the prompt lacks."""
    is_chosen = not row.named.keys().isdisjoint(PROMPT_COLUMNS)  # then any other question has been passed over
    parts = [name for name in (*PROMPT_PARTS, *(() if is_chosen else QUESTIONS)) if row.offers(name)]
    if not parts:
        return
    text = MessageText(prompt)
    if lost := [name for name in parts if name not in row.named and row.get(name) not in text]:
        inputs = row.named.get("input", ["input"] if row.offers("input") else [])
        raise row.error(
            f"the prompt lacks the text in {' and '.join(map(_quoted, lost))}. "
            f"To add it after the question, give --data.columns input={'+'.join(dict.fromkeys([*inputs, *lost]))}. "
            f"If it is not for the model, give --data.columns {' '.join(f'{name}=' for name in lost)} instead."
        )


def refuse_media(row: Row) -> None:
    """Refuse a row that has a picture. Tasks for agents have a container's name in `image`, which is none."""
    for name in filter(row.offers, _MEDIA_COLUMNS):
        value = row.get(name)
        is_container = name == "image" and isinstance(value, str) and _CONTAINER_NAME.fullmatch(value)
        if not is_container and any(value if isinstance(value, list) else [value is not False]):
            raise row.error(
                f"the row has {_quoted(name)}, but minirl trains on text alone, and the model would not see that. "
                f"If the text is enough, give --data.columns {name}= to hide it."
            )


def unseen_columns(row: Row, messages: Messages, read: Iterable[str | None]) -> list[str]:
    """Return the filled columns that are neither `read`, nor parts of a prompt whose text the messages have."""
    text = MessageText(messages)
    seen = {name for name in (*read, tools_column(row)) if name}
    for name in (*PROMPT_COLUMNS, *PROMPT_PARTS, *SYSTEMS):
        is_added = name in row.named and name in ("input", "context")
        if row.has(name) and (is_added or (texts_in(row.get(name)) and row.get(name) in text)):
            seen.add(name)
    seen |= row.sources_of(seen)
    return [name for name in filled_columns(row) if name.lower() not in seen]


def filled_columns(row: Row) -> list[str]:
    """Return the row's own columns that hold something."""
    copies = row.named.keys() - row.sources_of(row.named)
    return [name for name in row.columns if name.lower() not in copies and row.is_filled(name)]


def _quoted(name: str) -> str:
    return f'"{name}"'
