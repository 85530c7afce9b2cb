"""Plain scripts that do the work of `language_model`, `text_classifier` and `table_qa`, for text_times.py.

python benchmarks/text_plain.py WORKLOAD RATE [RATE ...]   one epoch on train.csv at each rate, with a checkpoint each
python benchmarks/text_plain.py WORKLOAD                   predictions for new.csv, from the first checkpoint
"""

import csv
import itertools
import random
import sys
from types import SimpleNamespace

import torch

GENERATOR, ENCODER, ANSWER_TOKENS = "distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2", 16


def rows_of(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class Plain:
    def batches(self, rows):
        return map(list, itertools.batched(rows, self.batch_size, strict=False))

    def splits(self):
        return rows_of("train.csv"), rows_of("val.csv")

    def new_rows(self):
        return rows_of("new.csv")

    def score(self, model, rows):
        return sum(self.loss(model, batch).item() * len(batch) for batch in self.batches(rows)) / len(rows)


class LanguageModel(Plain):
    batch_size = 8

    def __init__(self):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(GENERATOR, pad_token="<|endoftext|>")

    def model(self):
        import peft
        from transformers import AutoModelForCausalLM

        adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True)
        return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(GENERATOR), adapters)

    def loss(self, model, rows):
        prompts = self.tokenizer([row["docstring"] + "\n" for row in rows]).input_ids
        answers = self.tokenizer([row["name"] + self.tokenizer.eos_token for row in rows]).input_ids
        batch = self.tokenizer.pad({"input_ids": list(map(list.__add__, prompts, answers))}, return_tensors="pt")
        is_prompt = torch.arange(batch.input_ids.shape[1]) < torch.tensor(list(map(len, prompts)))[:, None]
        labels = batch.input_ids.masked_fill(is_prompt | (batch.attention_mask == 0), -100)
        return model(**batch, labels=labels, use_cache=False).loss

    def predict(self, model, rows):
        texts = [row["docstring"] + "\n" for row in rows]
        batch = self.tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        found = model.generate(**batch, max_new_tokens=ANSWER_TOKENS, pad_token_id=self.tokenizer.pad_token_id)
        return zip(self.tokenizer.batch_decode(found[:, batch.input_ids.shape[1] :], skip_special_tokens=True))


class TextClassifier(Plain):
    batch_size = 16

    def __init__(self):
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(ENCODER)
        self.classes = sorted({row["package"] for row in rows_of("train.csv")})

    def model(self):
        from transformers import AutoModelForSequenceClassification

        return AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(self.classes))

    def tokens(self, rows):
        return self.tokenizer([row["docstring"] for row in rows], padding=True, truncation=True, return_tensors="pt")

    def loss(self, model, rows):
        labels = torch.tensor([self.classes.index(row["package"]) for row in rows])
        return model(**self.tokens(rows), labels=labels).loss

    def predict(self, model, rows):
        chances = model(**self.tokens(rows)).logits.softmax(1)
        return [(self.classes[row.argmax()], *row.tolist()) for row in chances]


class TableQa(Plain):
    """The workload's own reader, warm start, parser and exploration, without the loop, the actors and the folder."""

    batch_size = 32

    def __init__(self):
        from trainables.table_qa.settings import ParserSettings

        self.settings = ParserSettings(method="mml")

    def splits(self):
        from trainables.table_qa.data import load
        from trainables.table_qa.settings import QuestionSettings

        splits, self.prepared = load(QuestionSettings(path="train.csv", val="val.csv"))
        torch.save(self.prepared.vocabulary, "vocabulary.pt")
        return list(splits.train), list(splits.val)

    def new_rows(self):
        from trainables.table_qa.reading import Reader

        return Reader().questions("new.csv", labelled=False)

    def model(self):
        from trainables.table_qa.parser import Parser

        self.actor = SimpleNamespace(number=0, buffer={}, cache={}, log=dict)
        return Parser(self.settings, torch.load("vocabulary.pt"))

    def loss(self, model, questions):
        from trainables.table_qa.acting import act

        with torch.no_grad():
            found = act(model.eval(), questions, self.actor, self.settings, self.prepared)
        scores = model.train().log_probabilities(model.encode(found.inputs), found.owners, found.traces)
        return -(found.weights * scores).sum()

    def best(self, model, questions):
        from trainables.table_qa.decoding import decode

        beams = decode(model, model.encode(model.inputs(questions)), questions, self.settings.beam)
        return [next((found.cursor for found in beam if found.cursor.program), None) for beam in beams]

    def score(self, model, rows):
        return sum(bool(one and one.is_right) for batch in self.batches(rows) for one in self.best(model, batch))

    def predict(self, model, questions):
        return [cursor.values if cursor else () for cursor in self.best(model, questions)]


def train(work, rates):
    rows, held_out = work.splits()
    for number, rate in enumerate(rates):
        torch.manual_seed(0)
        model = work.model().train()
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        optimizer = torch.optim.AdamW(weights.values(), rate, fused=True)
        for batch in work.batches(random.Random(0).sample(rows, len(rows))):
            optimizer.zero_grad()
            work.loss(model, batch).backward()
            optimizer.step()
        with torch.no_grad():
            print(rate, work.score(model.eval(), held_out))
        torch.save({"model": weights, "optimizer": optimizer.state_dict()}, f"plain-{number}.pt")


@torch.no_grad()
def predict(work):
    model = work.model().eval()
    model.load_state_dict(torch.load("plain-0.pt", mmap=True)["model"], strict=False)
    with open("plain.csv", "w", newline="", encoding="utf-8") as file:
        for batch in work.batches(work.new_rows()):
            csv.writer(file).writerows(work.predict(model, batch))


if __name__ == "__main__":
    chosen = {"language_model": LanguageModel, "text_classifier": TextClassifier, "table_qa": TableQa}[sys.argv[1]]()
    train(chosen, list(map(float, sys.argv[2:]))) if sys.argv[2:] else predict(chosen)
