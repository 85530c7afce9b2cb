"""The sketch predictor: from a question to the operators of its program, without their arguments."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.table_qa.encoders import Encoder, Words
from trainables.table_qa.operators import END, MOST_EXPRESSIONS


class SketchPredictor(nn.Module):
    """A sketch is MOST_EXPRESSIONS tokens, filled up with END."""

    def __init__(self, vocabulary: list[str], width: int, dropout: float) -> None:
        super().__init__()
        self.encoder = Encoder(Words(vocabulary, width, dropout), width, dropout)
        self.operators = nn.Embedding(END + 1, width)
        self.begin = nn.Linear(width, width)
        self.decoder = nn.LSTM(width, width, batch_first=True)
        self.scores = nn.Sequential(nn.Linear(2 * width, width), nn.Tanh(), nn.Linear(width, END + 1))

    def forward(self, *inputs: Tensor, sketches: Tensor | None = None, beam: int = 0) -> Tensor:
        """The log-probability of each question's given sketches, or else its likeliest ones."""
        states, is_word = self.encoder(*inputs)[0], (inputs[1] > 0)[:, None]
        if sketches is not None:
            scores = self._next(states, is_word, sketches[..., :-1])
            return scores.gather(-1, sketches[..., None]).sum((-1, -2))
        sketches = torch.zeros(len(states), 1, 0, dtype=torch.int64, device=states.device)
        totals = states.new_zeros(len(states), 1)
        for _ in range(MOST_EXPRESSIONS):
            totals = (totals[..., None] + self._next(states, is_word, sketches)[:, :, -1]).flatten(1)
            totals, best = totals.topk(min(beam, totals.shape[1]))
            earlier = sketches.take_along_dim(best[..., None] // (END + 1), dim=1)
            sketches = torch.cat([earlier, best[..., None] % (END + 1)], dim=-1)
        return sketches

    def _next(self, states: Tensor, is_word: Tensor, beginnings: Tensor) -> Tensor:
        """Question, sketch, place, token."""
        summary = self.begin(states.masked_fill(~is_word.mT, -1).amax(1))
        inputs = self.operators(F.pad(beginnings, (1, 0), value=END)) + summary[:, None, None]
        hidden = self.decoder(inputs.flatten(0, 1))[0].reshape(len(states), -1, inputs.shape[-1])
        context = F.scaled_dot_product_attention(hidden, states, states, is_word, scale=1)
        return self.scores(torch.cat([hidden, context], dim=-1)).log_softmax(-1).unflatten(1, inputs.shape[1:3])
