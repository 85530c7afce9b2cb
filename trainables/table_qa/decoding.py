"""Beam search and sampling without replacement, for a batch of questions at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainables.table_qa.cursors import Cursor, start
from trainables.table_qa.operators import END
from trainables.table_qa.parser import IMPOSSIBLE, Encoded, Parser, as_masks
from trainables.table_qa.questions import Question


class Found(NamedTuple):
    cursor: Cursor
    log_probability: float


def decode(
    parser: Parser,
    encoded: Encoded,
    questions: Sequence[Question],
    width: int,
    at_random: bool = False,
    allowed: Callable[[int, Cursor], int] = lambda owner, cursor: cursor.choices,
) -> list[list[Found]]:
    """For each question, the programs and dead ends that a beam of this width came to, the likeliest first."""
    count, size = encoded.families.shape
    device, prefixes = encoded.states.device, parser.roots(encoded)
    going = [(owner, start(question, parser.sketch_first)) for owner, question in enumerate(questions)]
    moves = [(owner, END, 0, owner * width) for owner in range(count)]  # parent, token, event, place in the beams
    totals = keys = torch.zeros(count, device=device)
    ended: list[list[Found]] = [[] for _ in questions]
    while going:
        parents, tokens, events, places = torch.tensor(moves, device=device).T
        prefixes, scores = parser.advance(encoded, prefixes, parents, tokens, events)
        is_barred = ~as_masks([allowed(*hypothesis) for hypothesis in going], size, device)
        totals = scores.masked_fill(is_barred, IMPOSSIBLE).log_softmax(1) + totals[:, None]
        totals = totals.masked_fill(is_barred, IMPOSSIBLE)
        keys = _perturbed(totals, keys).masked_fill(is_barred, IMPOSSIBLE) if at_random else totals
        beams = keys.new_full((count * width, size), IMPOSSIBLE).index_copy(0, places, keys)
        best_keys, best = beams.reshape(count, -1).topk(width)
        nodes = {move[3]: node for node, move in enumerate(moves)}
        before, going, moves, known = going, [], [], totals.cpu().numpy()
        for owner, (top, real) in enumerate(zip(best.tolist(), (best_keys > IMPOSSIBLE).sum(1).tolist(), strict=True)):
            # Each program that has been drawn takes up a place for good.
            for rank, choice in enumerate(top[: min(real, width - at_random * len(ended[owner]))]):
                node, token = nodes[owner * width + choice // size], choice % size
                if (cursor := before[node][1].after(token)).choices:
                    going.append((owner, cursor))
                    moves.append((node, token, cursor.event, owner * width + rank))
                else:
                    ended[owner].append(Found(cursor, float(known[node, token])))
        taken = torch.tensor([node * size + token for node, token, _, _ in moves], dtype=torch.int64, device=device)
        totals, keys = totals.take(taken), keys.take(taken)
    return [sorted(finished, key=lambda found: -found.log_probability) for finished in ended]


def _perturbed(totals: Tensor, of_parents: Tensor) -> Tensor:
    """Gumbel noise, shifted so that the best child has its parent's key (Kool et al. 2019)."""
    noisy = totals - torch.rand_like(totals).clamp(min=1e-20).log().neg().log()
    gap = torch.log1p(-(noisy - noisy.amax(1, keepdim=True)).exp())
    return -torch.logaddexp(-of_parents[:, None], gap - noisy)
