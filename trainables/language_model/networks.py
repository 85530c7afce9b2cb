"""From token numbers to scores for the next token."""

from typing import Self, cast

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from orchestration import NameOrFolder, SettingError, Settings, how_to_install


class NetworkSettings(Settings):
    name: NameOrFolder = "gpt"  # or a Hugging Face causal model, for which the other keys don't count
    width: PositiveInt = 128
    layers: PositiveInt = 4
    heads: PositiveInt = 4
    dropout: float = Field(0.0, ge=0, lt=1)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("needs a width that is a multiple of twice the number of heads")
        return self


class Gpt(nn.Module):
    """With rotary positions, so that a curriculum can change the sequence length."""

    def __init__(self, settings: NetworkSettings, vocabulary: int) -> None:
        super().__init__()
        self.half_head = settings.width // settings.heads // 2
        self.embedding = nn.Embedding(vocabulary, settings.width)
        self.layers = nn.ModuleList(_Layer(settings) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.width)
        self.scores = nn.Linear(settings.width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        speeds = 10_000 ** -(torch.arange(self.half_head, device=tokens.device) / self.half_head)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * speeds
        cos, sin, states = angles.cos(), angles.sin(), self.embedding(tokens)
        for layer in self.layers:
            states = layer(states, cos, sin)
        return self.scores(self.norm(states))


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
    def __init__(self, name: str, vocabulary: int) -> None:
        super().__init__()
        try:
            from transformers import AutoModelForCausalLM
        except ImportError:
            raise SettingError("model.name", how_to_install("huggingface")) from None
        try:
            self.network = AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, use_safetensors=True, use_kernels=False
            )
        except (OSError, ValueError) as error:
            raise SettingError("model.name", f"can't be loaded: {str(error).splitlines()[0]}") from None
        known = cast(nn.Embedding, self.network.get_input_embeddings()).num_embeddings
        if not known / 2 < vocabulary <= known:
            raise SettingError(
                "data.tokenizer", f"has {vocabulary:,} tokens, and the model {known:,}. Set it to {name}."
            )
        self.train()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.network(input_ids=tokens, use_cache=False).logits
