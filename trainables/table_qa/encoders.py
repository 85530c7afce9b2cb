"""From a question and its table's columns to a vector for each word, column and entity."""

import torch
from torch import Tensor, nn

from orchestration import SettingError, how_to_install
from trainables.table_qa.features import BY_NAME, BY_VALUE, IN_ENTITY, SLOT_FEATURES, WORD_FEATURES
from trainables.table_qa.inputs import FIRST_WORD, UNKNOWN, Vocabulary, WordPieces


class Words(nn.Module):
    """Embeddings that are learned from scratch."""

    def __init__(self, vocabulary: list[str], width: int, dropout: float) -> None:
        super().__init__()
        self.spelling = Vocabulary(vocabulary)
        self.width, self.forgetting = width, dropout / 4
        self.embedding = nn.Embedding(FIRST_WORD + len(vocabulary), width)
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, pieces: Tensor) -> Tensor:
        if self.training:  # other tables have other words
            pieces = pieces.masked_fill(torch.rand(pieces.shape, device=pieces.device) < self.forgetting, UNKNOWN)
        return 4 * self.embedding(pieces)  # Adam then moves them faster, which rare words need


class Pretrained(nn.Module):
    """Embeddings from a Hugging Face model."""

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__()
        try:
            from transformers import AutoModel, AutoTokenizer
        except ImportError:
            raise SettingError("model.encoder", how_to_install("huggingface")) from None
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
            self.pretrained = AutoModel.from_pretrained(
                name, revision=revision, dtype=torch.float32, use_safetensors=True, use_kernels=False
            )
        except (OSError, ValueError) as error:
            raise SettingError("model.encoder", f"can't be loaded: {str(error).splitlines()[0]}") from None
        if tokenizer.cls_token_id is None or tokenizer.sep_token_id is None:
            raise SettingError("model.encoder", "should be an encoder in the manner of BERT, with CLS and SEP tokens.")
        self.width = self.pretrained.config.hidden_size
        longest = min(tokenizer.model_max_length, self.pretrained.config.max_position_embeddings - 2)
        self.spelling = WordPieces(tokenizer, longest)
        self.train()

    def forward(self, pieces: Tensor) -> Tensor:
        pieces = pieces[:, : int((pieces > 0).sum(1).max())]
        return self.pretrained(input_ids=(pieces - 1).clamp(min=0), attention_mask=pieces > 0).last_hidden_state


class Encoder(nn.Module):
    def __init__(self, embedding: Words | Pretrained, width: int, dropout: float) -> None:
        super().__init__()
        self.embedding, self.dropout = embedding, nn.Dropout(dropout)
        self.word = nn.Linear(embedding.width, width) if embedding.width != width else nn.Identity()
        self.word_features = nn.Linear(WORD_FEATURES, width)
        self.linked_columns = nn.Linear(SLOT_FEATURES, width, bias=False)
        self.readers = nn.ModuleList(nn.LSTM(width, width // 2, batch_first=True) for _ in range(2))
        self.slot_features = nn.Linear(SLOT_FEATURES, width)
        self.slot = nn.Linear(3 * width, width)
        self.refine = nn.Sequential(nn.ReLU(), nn.Linear(width, width))

    def forward(
        self, pieces: Tensor, word_places: Tensor, name_places: Tensor, words: Tensor, slots: Tensor, links: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The vectors of the question's words, and of the slots. Padding changes neither."""
        embedded = self.dropout(self.word(self.embedding(pieces)))
        names = _mean(_at(embedded, name_places.flatten(1)).unflatten(1, name_places.shape[1:]), name_places > 0)
        # A word is linked to a column by its name or by a value, and to an entity by being in it.
        by_name, by_value = (_shares(links & bits > 0, 1).mT for bits in (BY_NAME | IN_ENTITY, BY_VALUE))
        inputs = _at(embedded, word_places) + self.word_features(words)
        inputs = inputs + self.linked_columns(_shares(links & (BY_NAME | BY_VALUE) > 0, 2) @ slots)
        lengths = (word_places > 0).sum(1, keepdim=True)
        backwards = (lengths - 1 - torch.arange(inputs.shape[1], device=inputs.device)) % inputs.shape[1]
        ahead, behind = self.readers[0](inputs)[0], self.readers[1](_at(inputs, backwards))[0]
        states = self.dropout(torch.cat([ahead, _at(behind, backwards)], dim=-1))
        mixed = self.slot(torch.cat([names, by_name @ states, by_value @ states], dim=-1)) + self.slot_features(slots)
        return states, mixed + self.refine(mixed)


def _at(vectors: Tensor, places: Tensor) -> Tensor:
    offsets = torch.arange(len(vectors), device=places.device)[:, None] * vectors.shape[1]
    return vectors.flatten(0, 1).index_select(0, (places + offsets).flatten()).unflatten(0, places.shape)


def _shares(present: Tensor, dim: int) -> Tensor:
    return present / present.sum(dim, keepdim=True).clamp(min=1)


def _mean(vectors: Tensor, present: Tensor) -> Tensor:
    return (vectors * _shares(present, -1)[..., None]).sum(-2)
