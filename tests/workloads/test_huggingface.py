"""Pretrained models from start to finish. Where their weights don't matter, the models are tiny and random."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import scans
import torch
import transformers
from pretrained import DISTILGPT2, MINILM, RESNET, SMOLLM, pretrained
from support import assert_same_training, history, in_a_fresh_process, last_state, run, series, sweep, trials

import orchestration
from orchestration import InputError
from trainables.language_model import conversations
from trainables.language_model.data import TextSettings

CAPITALS = {"France": "Paris", "Peru": "Lima", "Japan": "Tokyo", "Kenya": "Nairobi", "the USA": "Washington, D.C."}
ASKINGS = ("Capital of {}?", "What is the capital of {}?", "Name the capital of {}, please.", "{}: its capital")
ANSWERS = pd.DataFrame(
    [(asking.format(land), city) for land, city in CAPITALS.items() for asking in ASKINGS], columns=["q", "a"]
)
TOPICS = {
    "food": ["soup", "bread", "cheese", "pasta", "salad", "cake", "rice", "pizza"],
    "sport": ["tennis", "football", "golf", "hockey", "rugby", "cricket", "boxing", "skiing"],
    "weather": ["rain", "snow", "fog", "thunder", "hail", "wind", "frost", "sunshine"],
}
REVIEWS = pd.DataFrame(
    [
        (form.format(word), topic)
        for topic, words in TOPICS.items()
        for word in words
        for form in ("I like {}", "We talked, at some length, about {}")
    ],
    columns=["text", "label"],
)
QUIET = {"mlflow": {"enabled": False}}


def small_tokenizer(name):
    texts = [*ANSWERS.q, *ANSWERS.a, *REVIEWS.text]
    return transformers.AutoTokenizer.from_pretrained(pretrained(name)).train_new_from_iterator(texts, 330)


def save_writer(folder, seed=0):
    """Its output layer is its embedding."""
    tokenizer = small_tokenizer(SMOLLM)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=len(tokenizer), tie_word_embeddings=True, max_position_embeddings=256
    )
    torch.manual_seed(seed)
    for part in (transformers.LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def save_encoder(folder, tokenizer):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(**sizes, vocab_size=len(tokenizer), initializer_range=0.3)
    for part in (transformers.BertModel(config), tokenizer):
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return save_writer(tmp_path_factory.mktemp("writer"))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"), small_tokenizer(MINILM))


def answering(model, **settings):
    ANSWERS.to_csv("answers.csv", index=False)
    data = {"path": "answers.csv", "prompt": "q", "answer": "a", "answer_tokens": 12}
    whole = {"trainable": "language_model", "data": data, "model": {"name": model}, "trainer": {"steps": 4}}
    return whole | QUIET | {"name": "answers"} | settings


def classifying(model, **settings):
    REVIEWS.to_csv("reviews.csv", index=False)
    whole = {"trainable": "text_classifier", "data": {"path": "reviews.csv"}, "model": {"name": model}}
    return whole | QUIET | {"name": "reviews", "trainer": {"epochs": 2}} | settings


def predictions(result, data):
    orchestration.predict(result.folder, data, "out.parquet", overwrite=True)
    return pd.read_parquet("out.parquet")


def examples_of(path, tokenizer, **columns):
    """Each training row's whole text, and the part of it that counts."""
    splits = conversations.conversation_splits(TextSettings(path=path, tokenizer=tokenizer, val=0, **columns))
    decode = conversations.tokenizer_for(splits.info).decode
    return [(decode(row.tokens), decode(row.tokens[row.is_answer])) for row in splits.train]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


CHAT = [
    {"role": role, "content": content}
    for role, content in [("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "See you")]
]


def test_only_the_answers_of_a_conversation_count():
    path = write_lines("chat.jsonl", [{"messages": CHAT}])
    [(text, counted)] = examples_of(path, pretrained(SMOLLM), messages="messages")
    theirs = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(CHAT, tokenize=False)
    assert (text, counted) == (theirs.rstrip(), "Hello<|im_end|>See you<|im_end|>")

    end = "<|endoftext|>"
    assert examples_of(path, pretrained(DISTILGPT2), messages="messages") == [
        (f"Hi\nHello{end}Bye\nSee you{end}", f"Hello{end}See you{end}")
    ]


def test_a_template_may_write_the_last_answer_differently(writer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(writer)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}<think>{% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
    )
    tokenizer.save_pretrained("thinking")
    path = write_lines("chat.jsonl", [{"messages": CHAT}])
    [(_, counted)] = examples_of(path, str(Path("thinking").absolute()), messages="messages")
    assert counted == "Hello<|im_end|><think>See you<|im_end|>"


def test_every_kind_of_table_gives_the_same_examples(writer):
    table = pd.concat([ANSWERS, pd.DataFrame({"q": ["Two\nlines", "Bond?", "Café?"], "a": ["NA", "007", "Sí"]})])
    table.to_parquet("a.parquet", index=False)
    answers, table = table.a, table.map(lambda text: unicodedata.normalize("NFD", text))
    table.to_csv("a.csv", index=False, sep=";", lineterminator="\r\n")
    shared = [[{"from": "human", "value": q}, {"from": "gpt", "value": a}] for q, a in table.to_numpy()]
    pd.DataFrame({"chat": list(map(json.dumps, shared))}).to_csv("chat.csv", index=False)

    expected = examples_of("a.parquet", writer, prompt="q", answer="a")
    assert [counted for _, counted in expected] == [f"{answer}<|im_end|>" for answer in answers]
    for path in ("a.csv", write_lines("a.jsonl", table.to_dict("records"))):
        assert examples_of(path, writer, prompt="Q", answer="a") == expected
    for path in ("chat.csv", write_lines("chat.jsonl", [{"chat": turns} for turns in shared])):
        assert examples_of(path, writer, messages="chat") == expected


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (CHAT[:1], "row 2: has no answer"),
        (CHAT[1:], "row 2: has no prompt"),
        ([{"role": "robot", "content": "Hi"}], "row 2: has the role 'robot'"),
        (None, "row 2: should be a list of messages"),
    ],
)
def test_a_bad_conversation_is_named(writer, row, problem):
    with pytest.raises(InputError, match=problem):
        examples_of(write_lines("chat.jsonl", [{"m": CHAT}, {"m": row}]), writer, messages="m")


def test_long_rows_are_cut_and_counted(writer):
    rows = [{"q": "a", "a": "b"}, {"q": "a", "a": "b " * 90}, {"q": "a " * 90, "a": "b"}]
    settings = {"prompt": "q", "answer": "a", "system": "c", "sequence_length": 60, "val": 0}
    splits = conversations.conversation_splits(
        TextSettings(path=write_lines("a.jsonl", rows), tokenizer=writer, **settings)
    )
    assert [len(row.tokens) < 60 for row in splits.train] == [True, False]
    assert "2 rows are cut at data.sequence_length, and 1 of them left out" in splits.description


def test_the_loss_is_the_mean_over_the_answers_tokens_however_rows_are_batched(writer):
    changes = {"data.val": "answers.csv", "trainer.validate_first": True, "optimizer": {"name": "SGD", "lr": 0.1}}
    whole = run(answering(writer), changes)
    assert_same_training(whole, run(answering(writer), changes | {"trainer.micro_batches": 4}), 1e-4)

    model, tokenizer = (
        kind.from_pretrained(writer) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    total = count = 0
    for question, answer in ANSWERS.to_numpy():
        asked = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        said = tokenizer(answer + "<|im_end|>").input_ids
        labels = torch.tensor([[-100] * len(asked.input_ids) + said])
        total += model(torch.tensor([asked.input_ids + said]), labels=labels).loss.item() * len(said)
        count += len(said)
    assert series(whole, "val/loss")[0] == pytest.approx(total / count, rel=1e-5)
    assert series(whole, "val/perplexity")[0] == pytest.approx(np.exp(total / count), rel=1e-4)


def test_tied_weights_survive_resuming_and_export(writer):
    unbroken = run(answering(writer), {"trainer.steps": 6})
    resumed = run(answering(writer), {"trainer.steps": 6, "trainer.resume_from": run(answering(writer)).folder})
    torch.testing.assert_close(last_state(resumed)["model"], last_state(unbroken)["model"], rtol=0, atol=0)

    orchestration.export(resumed.folder, "tuned", format="huggingface", checkpoint="last")
    ours = orchestration.load(resumed.folder, checkpoint="last").module.network
    before, theirs = map(transformers.AutoModelForCausalLM.from_pretrained, (writer, "tuned"))
    for model in (ours, theirs):
        assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(ours.lm_head.weight, theirs.lm_head.weight)
    assert not torch.equal(before.lm_head.weight, theirs.lm_head.weight)


def generated(folder, question):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": question}]
    asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**asked, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(tokens[0, asked.input_ids.shape[1] :], skip_special_tokens=True).strip()


@pytest.mark.slow
def test_lora_teaches_a_real_model_to_answer_and_the_export_answers_alike():
    changes = {"model.lora": True, "optimizer.lr": 3e-3, "trainer": {"steps": 16, "validate_first": True}}
    result = run(answering(pretrained(DISTILGPT2)), changes | {"trainer.validate_every": "16 steps"})
    losses = series(result, "val/loss")
    assert losses[16] < losses[0] / 3

    ANSWERS[["q"]][:5:4].to_csv("new.csv", index=False)
    found = predictions(result, "new.csv")
    assert set(found.prediction) <= set(CAPITALS.values())
    orchestration.export(result.folder, "tuned", format="huggingface")
    assert [generated("tuned", question) for question in found.prompt] == list(found.prediction)


@pytest.mark.parametrize("kind", ["gpt2", "bloom"])
def test_an_answer_does_not_depend_on_the_prompts_beside_it(kind):
    tokenizer = small_tokenizer(SMOLLM)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 200}
    config = transformers.AutoConfig.for_model(kind, **sizes, vocab_size=len(tokenizer), initializer_range=0.5)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.repetition_penalty = 1.5
    for part in (model, tokenizer):
        part.save_pretrained("writer")
    trained = orchestration.load(run(answering("./writer", trainer={"steps": 1})).folder)

    def length(text):
        messages = [{"role": "user", "content": text}]
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids)

    near_the_limit = next(text for count in range(200) if length(text := "~" * count) == 197)
    asked = pd.DataFrame({"q": [*ANSWERS.q[:3], near_the_limit, *ANSWERS.q[3:6]]})
    alone = [trained.predict(asked[row : row + 1]).prediction.item() for row in range(len(asked))]
    assert list(trained.predict(asked).prediction) == alone
    assert len(set(alone)) > 3


def test_rank_alpha_and_rate_are_searched_and_the_base_stays_as_it_was(writer):
    space = {"model.lora.rank": [2, 4], "model.lora.alpha": [4, 32]}
    search = {"space": space, "algorithm": "grid", "confirm": 0}
    result = sweep(answering(writer, search=search), {"model.lora.targets": "q_proj"})
    assert len({trial["val/loss"] for trial in trials(result)}) == 4
    assert set(series(result, "train/lr").values()) == {5e-4}

    model = orchestration.load(result.folder).module.network
    rank = result.best.params["model.lora.rank"]
    assert [tuple(one.shape) for one in model.parameters() if one.requires_grad] == [(rank, 32), (32, rank)]
    base = transformers.AutoModelForCausalLM.from_pretrained(writer)
    torch.testing.assert_close(model.unload().state_dict(), base.state_dict(), rtol=0, atol=0)
    assert orchestration.evaluate(result.folder, data="answers.csv").rows == len(ANSWERS)
    with pytest.raises(InputError, match=r"model.lora.targets.*Did you mean 'q_proj'"):
        run(answering(writer), {"model.lora.targets": "qproj", "lr_scheduler": "cosine"})


def test_running_text_takes_the_models_tokenizer(writer):
    Path("book.txt").write_text("\n".join([*REVIEWS.text] * 5))
    result = run(answering(writer, data={"path": "book.txt", "sequence_length": 8}))
    assert set(series(result, "train/lr").values()) == {5e-5}
    orchestration.export(result.folder, "tuned", format="huggingface")
    theirs, ours = map(transformers.AutoTokenizer.from_pretrained, (writer, "tuned"))
    tokens, model = ours("I like").input_ids, transformers.AutoModelForCausalLM.from_pretrained("tuned")
    for _ in range(32):
        tokens.append(int(model(torch.tensor([tokens[-8:]])).logits[0, -1].argmax()))
    found = orchestration.load(result.folder).predict(pd.DataFrame({"text": ["I like"]}))
    assert found.continuation.item() == ours.decode(tokens[-32:])
    assert (ours.get_vocab(), ours.chat_template) == (theirs.get_vocab(), theirs.chat_template)


@pytest.mark.parametrize(
    ("way", "learns"),
    [({}, ""), ({"model.freeze": True}, "pooler|classifier"), ({"model.lora.dropout": 0.1}, "pooler|classifier|lora_")],
)
def test_a_classifier_predicts_as_its_export_does(encoder, way, learns):
    result = run(classifying(encoder), way | {"optimizer.lr": 1e-2})
    named = pd.Series({n: one.requires_grad for n, one in orchestration.load(result.folder).module.named_parameters()})
    assert list(named) == list(named.index.str.contains(learns))
    assert orchestration.evaluate(result.folder).metrics == pytest.approx(result.best.metrics)

    found = predictions(result, "reviews.csv")
    orchestration.export(result.folder, "tuned", format="huggingface")
    theirs = transformers.pipeline("text-classification", "tuned")(list(REVIEWS.text))
    assert [one["label"] for one in theirs] == list(found.prediction)
    assert [one["score"] for one in theirs] == pytest.approx(list(found.filter(like="probability").max(axis=1)), 1e-4)


@pytest.mark.slow
def test_a_classifier_of_pairs_is_served_by_mlflow_and_onnx(encoder):
    import onnxruntime

    pairs = REVIEWS.assign(other=list(REVIEWS.text[::-1]), label=[10, 2, 7] * 16)
    pairs.to_csv("pairs.csv", index=False)
    result = run(classifying(encoder, data={"path": "pairs.csv", "text": ["text", "other"], "weighted_loss": True}))
    found = predictions(result, "pairs.csv").drop(columns=["row", "label"])
    assert list(found) == ["prediction", "probability_2", "probability_7", "probability_10"]
    for out in ("model", "model.onnx"):
        orchestration.export(result.folder, out)
    pd.testing.assert_frame_equal(in_a_fresh_process("model", "pd.read_csv('pairs.csv')"), found)

    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    inputs = tokenizer(list(pairs.text), list(pairs.other), padding=True, return_tensors="np")
    _, probabilities = onnxruntime.InferenceSession("model.onnx").run(None, dict(inputs))
    np.testing.assert_allclose(probabilities, found.iloc[:, 1:], atol=1e-4)


@pytest.mark.slow
def test_a_real_encoder_learns_with_no_settings_but_the_table():
    result = run(classifying(pretrained(MINILM)) | {"model": {}}, {"trainer.epochs": 4})
    assert set(series(result, "train/lr").values()) == {5e-5}
    assert result.best.metrics["val/accuracy"] >= 0.9


def test_a_frozen_encoder_has_no_dropout(encoder):
    transformers.AutoConfig.from_pretrained(encoder, classifier_dropout=0.0).save_pretrained(
        shutil.copytree(encoder, "e")
    )
    changes = {"model.freeze": True, "optimizer.lr": 0, "data.val": "reviews.csv", "trainer.epochs": 1}
    scores = history(run(classifying("./e"), changes), 0)
    assert scores[3, "train/loss"] == pytest.approx(scores[3, "val/loss"], rel=1e-5)


def test_each_searched_encoder_gets_its_own_tokenizer(encoder):
    other = save_encoder(Path("other").absolute(), small_tokenizer(MINILM).train_new_from_iterator(REVIEWS.text, 60))
    search = {"space": {"model.name": [encoder, other]}, "algorithm": "grid", "confirm": 0}
    result = sweep(classifying(encoder, search=search))
    assert history(result, 1) == history(run(classifying(other)), 0)
    scores = orchestration.evaluate(result.folder, trial=1)
    assert scores.metrics == pytest.approx(scores.recorded)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"label": ["a", None, "b"] * 16}, "column 'label', row 2: has no label"),
        ({"label": range(48)}, "data.target: has 48 different values"),
        ({"label": ["Spam", "spam"] * 24}, "has both 'Spam' and 'spam'"),
        ({"text": ""}, "column 'text': is empty"),
    ],
)
def test_a_bad_table_is_refused(encoder, change, problem):
    experiment = classifying(encoder)
    REVIEWS.assign(**change).to_csv("reviews.csv", index=False)
    with pytest.raises(InputError, match=problem):
        run(experiment)


def test_a_repeated_text_stays_in_one_split(encoder):
    from trainables.text_classifier import data

    pd.concat([REVIEWS] * 3).to_csv("thrice.csv", index=False)
    splits = data.text_splits(data.TextSettings(path="thrice.csv", tokenizer=encoder), None)
    train, val = ({row.inputs["input_ids"].tobytes() for row in rows} for rows in (splits.train, splits.val))
    assert (len(train), len(val), train & val) == (38, 10, set())


OWN = """
import torch, transformers, orchestration

class Own(orchestration.Trainable):
    class Model(orchestration.Settings):
        name: str
        way: str = "plain"

    def data(self, settings):
        rows = torch.utils.data.TensorDataset(torch.arange(80).view(20, 4), torch.arange(20) % 2)
        return orchestration.Splits(rows, info={"classes": ["even", "odd"]})

    def model(self, settings, data):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(settings.name)
        if settings.way == "lora":
            import peft

            return peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"]))
        return torch.nn.Sequential(model) if settings.way == "wrapped" else model

    def loss(self, model, batch):
        return torch.nn.functional.cross_entropy(model(batch[0]).logits, batch[1])
"""


def own(name, **model):
    Path("own.py").write_text(OWN)
    return QUIET | {"name": "own", "trainable": "own.py:Own", "model": {"name": name} | model, "trainer": {"steps": 2}}


@pytest.mark.parametrize("way", ["plain", "lora"])
def test_a_users_own_model_is_exported(encoder, way):
    result = run(own(encoder, way=way), {"optimizer.lr": 0.05})
    orchestration.export(result.folder, "tuned", format="huggingface")
    theirs, tokens = transformers.AutoModelForSequenceClassification.from_pretrained("tuned"), torch.arange(9)[None]
    torch.testing.assert_close(theirs(tokens).logits, orchestration.load(result.folder).module(tokens).logits)
    assert theirs.config.id2label == {0: "even", 1: "odd"}
    assert len(transformers.AutoTokenizer.from_pretrained("tuned")) == theirs.config.vocab_size


def test_another_kind_of_model_is_refused(encoder):
    with pytest.raises(InputError, match=r"Only a Transformers or peft model.*is a Sequential"):
        orchestration.export(run(own(encoder, way="wrapped")).folder, "tuned", format="huggingface")
    assert not Path("tuned").exists()


OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def publish(encoder, tmp_path_factory, monkeypatch):
    """Puts a commit of lab/encoder into a cache of its own, and moves `main` to it."""
    cache = tmp_path_factory.mktemp("hub")
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    (home := cache / "models--lab--encoder").joinpath("refs").mkdir(parents=True)

    def put(commit, seed):
        shutil.copytree(encoder, home / "snapshots" / commit)
        torch.manual_seed(seed)
        transformers.BertModel(transformers.BertConfig.from_pretrained(encoder)).save_pretrained(
            home / "snapshots" / commit
        )
        (home / "refs/main").write_text(commit)

    put(OLD, 0)
    return put


def script(name):
    load = f"transformers.AutoModel.from_pretrained('{name}')"
    Path("train.py").write_text(f"import transformers\nprint(f'val_loss={{{load}.pooler.dense.weight.sum()}}')\n")
    return QUIET | {"name": "script", "command": "python train.py", "objective": {"metric": "val_loss"}}


@pytest.mark.parametrize("experiment", [classifying, own, pytest.param(script, marks=pytest.mark.slow)])
def test_a_new_revision_starts_a_new_folder(publish, experiment, capsys):
    first = run(experiment("lab/encoder"))
    assert run(experiment("lab/encoder")).folder == first.folder
    publish(NEW, 1)
    second = run(experiment("lab/encoder"))
    assert second.folder != first.folder
    assert second.best.metrics != first.best.metrics
    assert f"the revision of lab/encoder, {OLD} -> {NEW}" in "".join(capsys.readouterr())
    with pytest.raises(InputError, match="was trained from another model"):
        run(experiment("lab/encoder"), resume=first.folder)
    if experiment is classifying:
        assert run(classifying("lab/encoder"), {"model.revision": OLD}).folder == first.folder
        assert last_state(first)["settings"]["model"]["revision"] == OLD


def pictures(shape):
    generator = np.random.default_rng(0)
    for number in range(8):
        PIL.Image.fromarray(generator.integers(0, 100 + 150 * (number % 2), shape, np.uint8)).save(f"{number}.png")
    scans.write_manifest(
        Path("train.csv"), [(n, f"{n}.png", n % 2) for n in range(8)], ("ID", "Image", "ValueToPredict")
    )
    model = {"backbone": pretrained(RESNET), "input_size": 32}
    return QUIET | {"name": "pictures", "trainable": "imaging", "data": {"train": "train.csv"}, "model": model}


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(32, 32, 3), (32, 32)])
def test_a_frozen_backbone_sees_pictures_as_timm_prepares_them(shape):
    import timm

    result = run(pictures(shape), {"model.freeze": True, "trainer.epochs": 2})
    theirs = timm.create_model(f"hf-hub:{RESNET}", pretrained=True, num_classes=0).eval()
    facts = timm.data.resolve_model_data_config(theirs) | {"input_size": (3, 32, 32), "crop_pct": 1}
    images = [timm.data.create_transform(**facts)(PIL.Image.open(f"{n}.png").convert("RGB")) for n in range(8)]
    expected = orchestration.load(result.folder).module.layers.head(theirs(torch.stack(images))).softmax(1)[:, 1]
    assert list(predictions(result, "train.csv").probability_1) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
def test_a_backbone_of_one_size_learns_from_a_folder_and_from_two_channels():
    import timm

    experiment, first = pictures((20, 24)), timm.create_model("test_vit")
    timm.models._hub.save_for_hf(first, "vit", safe_serialization=True)
    rows = [(n, f"{n}.png", f"{7 - n}.png", n / 3) for n in range(8)]
    scans.write_manifest(Path("train.csv"), rows, ("ID", "Channel_0", "Channel_1", "ValueToPredict"))
    result = run(experiment | {"model": {"backbone": "./vit"}}, {"trainer.epochs": 1})
    trained = orchestration.load(result.folder).module.layers.backbone
    assert trained.patch_embed.proj.in_channels == 2
    assert (trained.pos_embed - first.pos_embed).abs().max().item() == pytest.approx(3e-4, rel=0.05)  # Adam's one step


def test_a_backbone_is_refused_for_masks():
    scans.segmentation_set()
    experiment = QUIET | {"name": "scans", "trainable": "imaging", "data": {"train": "train.csv"}}
    with pytest.raises(InputError, match="is for classes and values of 2D images, and this is 3D segmentation"):
        run(experiment, {"model.backbone": pretrained(RESNET), "lr_scheduler": "cosine"})
