"""The policy: an LSTM that writes programs by pointing into a memory of operators, columns, entities and results."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.table_qa.cursors import MASK_BYTES, OUTCOMES
from trainables.table_qa.encoders import Encoder, Pretrained, Words
from trainables.table_qa.features import LINKS
from trainables.table_qa.inputs import Inputs, Vocabulary, in_common_sizes, inputs_of
from trainables.table_qa.operators import END, FIRST_COLUMN, FIRST_RESULT, MOST_EXPRESSIONS
from trainables.table_qa.questions import Question
from trainables.table_qa.settings import SMALL, ParserSettings
from trainables.table_qa.sketches import SketchPredictor

IMPOSSIBLE = -1e9
_RESULTS = FIRST_COLUMN - FIRST_RESULT


class Encoded(NamedTuple):
    states: Tensor  # question, word, width
    blank: Tensor  # question, 1, word: IMPOSSIBLE at padding
    pointers: Tensor  # question, word, slot: how strongly attending to a word speaks for a slot
    memory: Tensor  # question, token, width
    families: Tensor  # question, token


class Prefixes(NamedTuple):
    """The decoder's state after each of several beginnings of programs, in the order of their questions."""

    owners: Tensor
    hidden: Tensor
    cell: Tensor
    output: Tensor
    results: Tensor  # the memory of what each expression gave
    used: Tensor  # for each token, whether one of its family has been written


class Parser(nn.Module):
    def __init__(self, settings: ParserSettings, vocabulary: list[str]) -> None:
        super().__init__()
        width, dropout = settings.width, settings.dropout
        embedding = (
            Words(vocabulary, width, dropout)
            if settings.encoder == SMALL
            else Pretrained(settings.encoder, settings.revision)
        )
        self.encoder, self.dropout = Encoder(embedding, width, dropout), nn.Dropout(dropout)
        self.sketch_first = settings.parser == "sketch_first"
        self.builtins = nn.Parameter(0.1 * torch.randn(FIRST_COLUMN, width))
        self.events = nn.Parameter(0.1 * torch.randn(OUTCOMES * MOST_EXPRESSIONS, width))
        self.link_weights = nn.Parameter(torch.ones(LINKS))
        self.begin = nn.Linear(width, width)
        self.cell = nn.LSTMCell(2 * width, width)
        self.query = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(2 * width, width)
        self.gates = nn.Linear(width, 2)
        self.sketcher = SketchPredictor(vocabulary, width, dropout) if settings.sketches else None
        # Not submodules: these stay with an actor when the encoder or the sketch predictor is elsewhere.
        self.spelling = embedding.spelling
        self.sketch_spelling = Vocabulary(vocabulary) if settings.encoder != SMALL else None

    def inputs(self, questions: Sequence[Question]) -> Inputs:
        return inputs_of(questions, self.spelling, self.builtins.device)

    def sketch_inputs(self, questions: Sequence[Question], inputs: Inputs) -> Inputs | None:
        if not self.sketcher:
            return None
        return inputs_of(questions, self.sketch_spelling, self.builtins.device) if self.sketch_spelling else inputs

    def encode(self, inputs: Inputs) -> Encoded:
        is_served = not hasattr(self.encoder.slot, "weight")
        states, slots = self.encoder(*(in_common_sizes(inputs) if is_served else inputs)[:-1])
        states, slots = states[:, : inputs.words.shape[1]], slots[:, : inputs.slots.shape[1]]
        count = len(states)
        return Encoded(
            states,
            IMPOSSIBLE * (inputs.word_places == 0)[:, None],
            _bits(inputs.links, LINKS).float() @ self.link_weights,
            torch.cat([self.builtins.expand(count, -1, -1), slots], dim=1),
            F.pad(inputs.families, (FIRST_COLUMN, 0)),
        )

    def roots(self, encoded: Encoded) -> Prefixes:
        summary = self.begin((encoded.states + encoded.blank.mT).amax(1))
        count, width = summary.shape
        owners, results = torch.arange(count, device=summary.device), summary.new_zeros(count, _RESULTS, width)
        return Prefixes(owners, summary.tanh(), summary, summary.tanh(), results, encoded.families < 0)

    def advance(
        self, encoded: Encoded, before: Prefixes, parents: Tensor, tokens: Tensor, events: Tensor
    ) -> tuple[Prefixes, Tensor]:
        """Extends some prefixes by a token each, and scores every token that could follow. The parents ascend."""
        owners, hidden, cell, output, results, used = (part.index_select(0, parents) for part in before)
        count, size = encoded.families.shape
        has_closed = (events % OUTCOMES > 0)[:, None]
        written = has_closed & (events[:, None] // OUTCOMES == torch.arange(_RESULTS, device=events.device))
        results = results + written[..., None] * output[:, None]
        families = encoded.families[owners]
        used = used | (families == families.gather(1, tokens[:, None])) & (families > 0)

        read = encoded.memory.flatten(0, 1).index_select(0, owners * size + tokens) + self.events[events]
        hidden, cell = self.cell(torch.cat([read, output], dim=1), (hidden, cell))

        # Products with a question's own words and memory are batched by question, to copy neither for each prefix.
        ranks = torch.arange(len(owners), device=owners.device) - torch.searchsorted(owners, owners)
        places = owners * (most := int(ranks.max()) + 1) + ranks

        def spread(rows: Tensor) -> Tensor:
            return rows.new_zeros(count * most, rows.shape[1]).index_copy(0, places, rows).unflatten(0, (count, most))

        def gathered(grid: Tensor) -> Tensor:
            return grid.flatten(0, 1).index_select(0, places)

        attention = torch.baddbmm(encoded.blank, spread(self.query(hidden)), encoded.states.mT).softmax(-1)
        output = self.dropout(self.output(torch.cat([hidden, gathered(attention @ encoded.states)], dim=1)).tanh())
        pointing, repeating = (3 * self.gates(output)).split(1, dim=1)
        parts = [(results * output[:, None]).sum(-1) / 4, (1 + pointing) * gathered(attention @ encoded.pointers)]
        scores = gathered(spread(output) @ encoded.memory.mT) + F.pad(torch.cat(parts, dim=1), (FIRST_RESULT, 0))
        return Prefixes(owners, hidden, cell, output, results, used), (scores + repeating * used).float()

    def log_probabilities(self, encoded: Encoded, owners: Tensor, traces: Tensor) -> Tensor:
        """Of whole programs. A prefix that several of them share is computed once."""
        tokens, events, size = traces[..., 0].long(), traces[..., 1].long(), encoded.families.shape[1]
        masks = traces[..., 2 : 2 + -(-size // 8)]
        choices = _bits(masks, 8).flatten(2) > 0
        is_going = choices.any(2)
        totals, prefixes = torch.zeros(len(owners), device=owners.device), self.roots(encoded)
        programs, nodes = torch.arange(len(owners), device=owners.device), owners
        tokens, events = F.pad(tokens, (1, 0), value=END), F.pad(events, (1, 0))
        for step in range(int(is_going.sum(1).max())):
            programs, nodes = programs[going := is_going[programs, step]], nodes[going]
            keys, nodes = ((nodes << 16) + (tokens[programs, step] << 8) + events[programs, step]).unique(True, True)
            prefixes, scores = self.advance(encoded, prefixes, keys >> 16, keys >> 8 & 255, keys & 255)
            scores = scores.index_select(0, nodes).masked_fill(~choices[programs, step, :size], IMPOSSIBLE)
            totals = totals.index_add(
                0, programs, -F.cross_entropy(scores, tokens[programs, step + 1], reduction="none")
            )
        return totals


def stacked(traces: Sequence[bytes], device: torch.device) -> Tensor:
    """Program, decision, byte."""
    longest = max(map(len, traces))
    joined = bytearray(b"".join(trace.ljust(longest, b"\0") for trace in traces))
    return torch.frombuffer(joined, dtype=torch.uint8).reshape(len(traces), -1, 2 + MASK_BYTES).to(device)


def as_masks(choices: Sequence[int], size: int, device: torch.device) -> Tensor:
    joined = np.frombuffer(b"".join([choice.to_bytes(MASK_BYTES, "little") for choice in choices]), np.uint8)
    bits = np.unpackbits(joined.reshape(-1, MASK_BYTES), axis=1, count=size, bitorder="little")
    return torch.from_numpy(bits.view(bool)).to(device)


def _bits(packed: Tensor, count: int) -> Tensor:
    return packed[..., None] >> torch.arange(count, device=packed.device, dtype=packed.dtype) & 1
