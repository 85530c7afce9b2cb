"""From token numbers to scores for the next token."""

import inspect
from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import NameOrFolder, Settings
from trainables.common.pretrained import OptionalLora, load_model, on_the_hub, require_fit, with_lora

GPT = "gpt"


class NetworkSettings(Settings):
    name: NameOrFolder = GPT  # or a Hugging Face causal model
    revision: str | None = None
    lora: OptionalLora = None
    # The rest is for `gpt`.
    width: PositiveInt = 128
    layers: PositiveInt = 4
    heads: PositiveInt = 4
    dropout: float = Field(0.0, ge=0, lt=1)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("needs a width that is a multiple of twice the number of heads")
        if self.name == GPT and (self.lora or self.revision):
            raise ValueError("needs a pretrained model in name, for lora and revision")
        return self

    def hub_models(self) -> dict[str, str]:
        return {} if self.name == GPT else on_the_hub("revision", self.name)


class Gpt(nn.Module):
    """With rotary positions, so that a curriculum can change the sequence length."""

    def __init__(self, settings: NetworkSettings, vocabulary: int) -> None:
        super().__init__()
        self.half_head = settings.width // settings.heads // 2
        self.embedding = nn.Embedding(vocabulary, settings.width)
        self.layers = nn.ModuleList(_Layer(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.width)
        self.scores = nn.Linear(settings.width, vocabulary)

    def forward(self, tokens: Tensor, first: int = 0) -> Tensor:
        speeds = 10_000 ** -(torch.arange(self.half_head, device=tokens.device) / self.half_head)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * speeds
        cos, sin, states = angles.cos(), angles.sin(), self.embedding(tokens)
        for layer in self.layers:
            states = layer(states, cos, sin)
        return self.scores(self.norm(states[:, first:] if first else states))

    def continued(self, rows: list[list[int]], most: int, ends: list[int]) -> list[list[int]]:
        found = []
        for row in rows:
            tokens = torch.tensor([row], device=self.embedding.weight.device)
            for _ in range(most):
                tokens = torch.cat([tokens, self(tokens, tokens.shape[1] - 1).argmax(2)], dim=1)
                if int(tokens[0, -1]) in ends:
                    break
            found.append(tokens[0, len(row) :].tolist())
        return found


class _Layer(nn.Module):
    def __init__(self, settings: NetworkSettings) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(settings.dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(settings.dropout),
        )

    def forward(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        parts = self.attend(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        even, odd = parts[:2].chunk(2, dim=-1)
        queries, keys = torch.cat([even * cos - odd * sin, even * sin + odd * cos], dim=-1).to(parts.dtype).unbind()
        attended = F.scaled_dot_product_attention(queries, keys, parts[2], is_causal=True)
        states = states + self.mix(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class HuggingFace(nn.Module):
    def __init__(self, settings: NetworkSettings, vocabulary: int, longest: int) -> None:
        super().__init__()
        network, _ = load_model("AutoModelForCausalLM", settings.name, settings.revision)
        require_fit(network, vocabulary, longest, "data.sequence_length")
        takes = inspect.signature(network.forward).parameters
        self.can_skip, self.can_pad_left = "logits_to_keep" in takes, "position_ids" in takes
        if settings.lora:
            network = with_lora(network, settings.lora, leave_out=[network.get_output_embeddings()])
        self.network = network
        self.train()

    def forward(self, tokens: Tensor, first: int = 0) -> Tensor:
        """The scores from position `first` on. With a large vocabulary, they are much of the work."""
        if first and self.can_skip:
            return self.network(input_ids=tokens, use_cache=False, logits_to_keep=tokens.shape[1] - first).logits
        logits = self.network(input_ids=tokens, use_cache=False).logits
        return logits[:, first:] if first else logits

    def continued(self, rows: list[list[int]], most: int, ends: list[int]) -> list[list[int]]:
        """The likeliest tokens after each row. From one of the `ends` on, there are only ends."""
        if len(rows) > 1 and not self.can_pad_left:
            return [self.continued([row], most, ends)[0] for row in rows]
        length, device = max(map(len, rows)), self.network.device
        # A row is padded with its own first token, since a model's penalty on repetition counts the padding too.
        tokens = torch.tensor([row[:1] * (length - len(row)) + row for row in rows], device=device)
        mask = torch.tensor([[0] * (length - len(row)) + [1] * len(row) for row in rows], device=device)
        limits = {"max_new_tokens": most, "eos_token_id": ends, "pad_token_id": ends[0]}
        found = self.network.generate(input_ids=tokens, attention_mask=mask, do_sample=False, num_beams=1, **limits)
        return found[:, length:].tolist()
