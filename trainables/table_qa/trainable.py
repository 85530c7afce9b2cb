import math
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from orchestration import Actor, Graph, InputError, Output, Splits, Trainable, Update
from trainables.table_qa import acting
from trainables.table_qa.acting import Experience
from trainables.table_qa.answers import written
from trainables.table_qa.data import load, new_questions
from trainables.table_qa.decoding import Found, decode
from trainables.table_qa.encoders import Pretrained, Words
from trainables.table_qa.inputs import UNKNOWN
from trainables.table_qa.parser import Parser
from trainables.table_qa.programs import readable
from trainables.table_qa.questions import Question
from trainables.table_qa.reading import inline_table, naming, question_of
from trainables.table_qa.settings import ParserSettings, QuestionSettings


class TableQa(Trainable):
    Data = QuestionSettings
    Model = ParserSettings
    val_batch_size = 128

    @classmethod
    def defaults(cls, data: Any, model: Any) -> Mapping[str, Any]:
        return {"model.method": model.default_method} if isinstance(model, ParserSettings) else {}

    def data(self, settings: QuestionSettings) -> Splits:
        splits, self.prepared = load(settings, (self.inherited or {}).get("vocabulary", ()))
        return splits

    def model(self, settings: ParserSettings, data: Splits) -> Parser:
        self.settings = settings
        return Parser(settings, data.info["vocabulary"])

    def adapt(self, weights: dict[str, Tensor], model: Parser, old: Any, new: Any) -> dict[str, Tensor]:
        """A new word starts where that model had it: among the unknown."""
        for name, module in model.named_modules():
            if isinstance(module, Words) and (saved := weights.get(key := f"{name}.embedding.weight")) is not None:
                new = saved[UNKNOWN].expand(module.embedding.num_embeddings - len(saved), -1)
                weights[key] = torch.cat([saved, new])
        return weights

    def collate(self, samples: list[Question]) -> list[Question]:
        return samples

    def act(self, model: Parser, batch: list[Question], actor: Actor) -> Experience | None:
        return acting.act(model, batch, actor, self.settings, self.prepared)

    def loss(self, model: Parser, batch: Experience) -> Output:
        scores = model.log_probabilities(model.encode(batch.inputs), batch.owners, batch.traces)
        return Output(-(batch.weights * scores).sum())

    def sketch_loss(self, model: Any, batch: Any) -> Tensor:
        counts = batch.owners.bincount().tolist()
        sketches = pad_sequence(batch.sketches.split(counts), batch_first=True, padding_value=-1)
        scores = model.sketcher(*batch.sketch_inputs[:-1], sketches=sketches.clamp(min=0))
        return -scores[sketches[..., 0] >= 0].mean()

    def parameters(self, model: Parser) -> Mapping[str, Iterable[nn.Parameter]]:
        parser_weights = [parameter for name, parameter in model.named_parameters() if not name.startswith("sketcher.")]
        return {"main": parser_weights} | ({"sketch": model.sketcher.parameters()} if model.sketcher else {})

    def step(self, model: Parser, update: Update) -> None:
        if isinstance(embedding := model.encoder.embedding, Pretrained):
            is_tuned = self.settings.tune_after is not None and update.step >= self.settings.tune_after
            embedding.requires_grad_(is_tuned).train(is_tuned)
        if model.sketcher:
            update(self.sketch_loss, "sketch")
        update(self.loss)

    def evaluate(self, model: Parser, batch: list[Question]) -> Output:
        """The loss is the probability that the policy doesn't give to right programs of the beam."""
        beams = self._beams(model, batch)
        right = [[found for found in beam if found.cursor.is_right] for beam in beams]
        chance = sum(math.exp(found.log_probability) for hypotheses in right for found in hypotheses) / len(batch)
        accuracy = sum(bool(beam) and beam[0].cursor.is_right for beam in beams) / len(batch)
        log = {"accuracy": accuracy, "oracle_accuracy": sum(map(bool, right)) / len(batch)}
        return Output(torch.tensor(1 - chance), log=log)

    def predict(self, model: Parser, batch: list[Question]) -> Mapping[str, Any]:
        best = [beam[0] if beam else None for beam in self._beams(model, batch)]
        answers = [list(map(written, found.cursor.values)) if found else [] for found in best]
        return {
            "id": [question.id for question in batch],
            "question": [question.text for question in batch],
            "answer": [
                "|".join(item.replace("\\", "\\\\").replace("|", r"\p") for item in answer) for answer in answers
            ],
            "program": [
                readable(found.cursor.state.question, found.cursor.program or b"") if found else "" for found in best
            ],
            "probability": [math.exp(found.log_probability) if found else 0.0 for found in best],
        }

    def read(self, location: str, settings: QuestionSettings, info: dict[str, Any], labelled: bool) -> list[Question]:
        return new_questions(location, settings, labelled)

    def schema(self, info: dict[str, Any], labelled: bool) -> pa.Schema:
        """A request carries its table as CSV text, since a served model reads no files."""
        return pa.schema([pa.field(name, pa.string(), nullable=False) for name in ("question", "table")])

    def encode(self, table: pa.Table, info: dict[str, Any], labelled: bool) -> list[Question]:
        questions = []
        for number, record in enumerate(table.to_pylist(), 1):
            with naming(f"Row {number}"):
                questions.append(question_of(record, str(number), inline_table(record["table"] or ""), labelled))
        return questions

    def graph(self, model: Parser, info: dict[str, Any]) -> Graph:
        raise InputError(
            "table_qa can't be an ONNX graph: between the steps of decoding, an interpreter runs the program on the "
            "table to say which tokens may follow. Use --format mlflow."
        )

    def _beams(self, model: Parser, questions: list[Question]) -> list[list[Found]]:
        ended = decode(model, model.encode(model.inputs(questions)), questions, self.settings.beam)
        return [[found for found in finished if found.cursor.program][: self.settings.beam] for finished in ended]
