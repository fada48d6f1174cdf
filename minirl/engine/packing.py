"""Sequences become micro-batches: balanced over the ranks under a token budget, then packed with no padding.

A group's prompt is packed once, all but its last token. Each sequence then brings its own last prompt token and
its completion, all but the last. So every completion token is predicted from a position of its own sequence.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from minirl.episode import Episodes, MicroBatch, Sequences
from minirl.routes import RouteFormat, Routes
from minirl.utils.memory import to_device

KEYS_PER_TOKEN = 4  # where attention copies the prompt's keys for each completion, keys have a budget too
# Work for a rank that has none, since it must still join every collective.
_FILLER = Sequences.scored_at_end([[np.zeros(3), np.zeros(3)]])
_NO_ROUTES = Routes(b"", bytearray())


def pack(sequences: Sequences, rows: Sequence[int], device: torch.device) -> MicroBatch:
    """Return these rows as one micro-batch, or filler if there are none."""
    source = sequences if rows else _FILLER
    groups = source.rows_by_prompt(rows or None)
    layout, tokens, positions, has_output, targets = [], [], [], [], []
    for group in groups:
        prompt = source.prompt_ids[group[0]]
        shared = len(prompt) - 1
        layout.append((shared, source.completion_ids.lengths[group].tolist()))
        tokens.append(prompt[:-1])
        positions.append(np.arange(shared))
        has_output.append(np.zeros(shared, bool))
        for row in group:
            completion, sampled = source.completion_ids[row], source.sampled[row]
            tokens += [source.prompt_ids[row][-1:], completion[:-1]]
            positions.append(shared + np.arange(len(completion)))
            has_output.append(sampled)
            targets.append(completion[sampled])

    def on_device(*parts: np.ndarray) -> Tensor:
        return to_device(np.concatenate(parts, dtype=np.int64), device)

    packed = [row for group in groups for row in group]
    lengths = source.lengths[packed]
    return MicroBatch(
        rows=packed if rows else [],
        layout=layout,
        tokens=on_device(*tokens),
        positions=on_device(*positions),
        output_index=on_device(np.flatnonzero(np.concatenate(has_output))),
        targets=on_device(*targets),
        episode_index=on_device(np.arange(len(packed)).repeat(lengths)),
        episode_lengths=on_device(lengths.repeat(lengths)),
    )


def with_routes(batch: MicroBatch, episodes: Episodes, route_format: RouteFormat) -> MicroBatch:
    """Return the micro-batch with its episodes' routes, in its tokens' order. Without any, the routers choose."""
    remaining = (episodes.routes[row] for row in batch.rows)
    pieces: list[tuple[bytes | bytearray, int]] = []
    for shared, lengths in batch.layout:
        group = [next(remaining, None) or _NO_ROUTES for _ in lengths]
        pieces.append((group[0].prefix, shared))
        pieces += [(routes.suffix, length) for routes, length in zip(group, lengths, strict=True)]
    return replace(batch, routing=route_format.replaying(pieces, batch.tokens.device))


@dataclass
class _Piece:
    """Sequences of one group that go into one micro-batch."""

    rows: list[int]
    tokens: int
    keys: int


def balance(
    sequences: Sequences,
    rows: Sequence[int],
    world_size: int,
    budget: int,
    whole_groups: bool = False,
    least_tokens: int = 0,
    copies_keys: bool = True,
) -> list[list[list[int]]]:
    """Return the rows of each micro-batch of each rank. All ranks get as many, at least one, and some may be empty.

    A group over the `budget` of tokens is split, unless `whole_groups`. What is still over it goes alone.
    A sequence counts as at least `least_tokens`. Keys count only if the model's attention `copies_keys`.
    The largest piece goes first, each into the emptiest micro-batch that has room.
    """
    groups, pieces = sequences.rows_by_prompt(rows), []
    for group in groups:
        if whole_groups:
            pieces += _split(sequences, group, len(group), sys.maxsize, least_tokens, copies_keys)
        else:  # with fewer groups than ranks, they are split to share the work
            parts = math.ceil(world_size / len(groups))
            pieces += _split(sequences, group, math.ceil(len(group) / parts), budget, least_tokens, copies_keys)

    least = math.ceil(sum(min(piece.tokens, budget) for piece in pieces) / (world_size * budget))
    micro_batches: list[list[int]] = [[] for _ in range(max(least, 1) * world_size)]
    tokens, keys = np.zeros(len(micro_batches), np.int64), np.zeros(len(micro_batches), np.int64)
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        has_room = (tokens == 0) | _fits(tokens + piece.tokens, keys + piece.keys, budget)
        if has_room.any():
            chosen = int(np.where(has_room, tokens, sys.maxsize).argmin())
        else:  # every rank gets another
            chosen = len(micro_batches)
            micro_batches += [[] for _ in range(world_size)]
            tokens, keys = np.pad(tokens, (0, world_size)), np.pad(keys, (0, world_size))
        micro_batches[chosen] += piece.rows
        tokens[chosen] += piece.tokens
        keys[chosen] += piece.keys
    order = np.argsort(-tokens, kind="stable")  # ranks wait for each other, so like sizes run side by side
    return [[micro_batches[number] for number in order[rank::world_size]] for rank in range(world_size)]


def _split(
    sequences: Sequences, group: list[int], max_rows: int, budget: int, least_tokens: int, copies_keys: bool
) -> list[_Piece]:
    shared = len(sequences.prompt_ids[group[0]]) - 1
    shared_keys = shared if copies_keys else 0
    pieces: list[_Piece] = []
    for row, own in zip(group, sequences.completion_ids.lengths[group].clip(min=least_tokens).tolist(), strict=True):
        last, keys = pieces[-1] if pieces else None, shared_keys + own
        if not last or len(last.rows) == max_rows or not _fits(last.tokens + own, last.keys + keys, budget):
            pieces.append(last := _Piece([], tokens=shared, keys=shared))
        last.rows.append(row)
        last.tokens += own
        last.keys += keys
    return pieces


def _fits(tokens: int | np.ndarray, keys: int | np.ndarray, budget: int) -> bool | np.ndarray:
    return (tokens <= budget) & (keys <= KEYS_PER_TOKEN * budget)
