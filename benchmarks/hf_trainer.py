"""One fine-tuning of distilgpt2 on prompts and answers, by `language_model` and by the Transformers `Trainer`.

    python benchmarks/hf_trainer.py [--steps 24] [--lora] [--threads 1]

Both get the same rows in the same order, the same settings, and batches padded to their longest row. Dropout is off,
so that the curves can be compared step by step. Each is a whole process that reads the file, trains, validates once
and saves one checkpoint with its optimizer.
"""

import argparse
import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, BATCH, VALIDATION_ROWS, RANK, ALPHA = "distilbert/distilgpt2", 4, 32, 8, 16


def rate(arguments):
    return 5e-4 if arguments.lora else 5e-5


def prepare(steps):
    import random

    import transformers

    from search_spaces.example_texts import docstrings

    rows = random.Random(0).sample(list(docstrings()), VALIDATION_ROWS + steps * BATCH)
    for name, part in (("val", rows[:VALIDATION_ROWS]), ("train", rows[VALIDATION_ROWS:])):
        with open(f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([("prompt", "answer", "package"), *part])
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    model.save_pretrained("model")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained("model")


def ours(arguments):
    import orchestration

    experiment = {
        "name": "tuned",
        "trainable": "language_model",
        "data": {"path": "train.csv", "val": "val.csv", "prompt": "prompt", "answer": "answer"},
        "model": {"name": "./model", "lora": arguments.lora and {"rank": RANK, "alpha": ALPHA}},
        "optimizer": {"lr": rate(arguments), "weight_decay": 0},
        "trainer": {"epochs": 1, "batch_size": BATCH, "shuffle": False, "clip_norm": 1, "log_every": "1 step"},
        "resources": {"cpus": arguments.threads, "gpus": 0},
        "mlflow": {"enabled": False},
    }
    result = orchestration.run(experiment, local=True)
    import pyarrow.parquet as pq

    points = pq.read_table(f"{result.folder}/metrics.parquet", filters=[("metric", "=", "train/loss")])
    return points.sort_by("step")["value"].to_pylist(), result.best.metrics["val/loss"]


def trainer(arguments):
    import torch
    import transformers

    torch.set_num_threads(arguments.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model", pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    if arguments.lora:
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
        model = peft.get_peft_model(model, config)

    def examples(name):
        with open(f"{name}.csv", newline="") as file:
            for row in csv.DictReader(file):
                prompt, answer = tokenizer([row["prompt"] + "\n", row["answer"] + tokenizer.eos_token]).input_ids
                yield {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    settings = transformers.TrainingArguments(
        "trained",
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        learning_rate=rate(arguments),
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        max_grad_norm=1,
        logging_steps=1,
        save_strategy="epoch",
        prediction_loss_only=True,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    peer = InOrder(model, settings, collator, list(examples("train")), list(examples("val")))
    peer.train()
    return [entry["loss"] for entry in peer.state.log_history if "loss" in entry], peer.evaluate()["eval_loss"]


def timed(side):
    """The wall time and the CPU time of a process that runs one side."""
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([sys.executable, __file__, *sys.argv[1:], "--side", side], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - began, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--lora", action="store_true", help="the adapters' first weights differ between the two")
    parser.add_argument("--side", choices=["ours", "trainer"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        Path(f"{arguments.side}.json").write_text(json.dumps(globals()[arguments.side](arguments)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        prepare(arguments.steps)
        curves = []
        for side in ("ours", "trainer"):
            wall, cpu = timed(side)
            curve, validation = json.loads(Path(f"{side}.json").read_text())
            curves.append(curve)
            print(
                f"{side:8} {wall:6.1f} s wall, {cpu:6.1f} s CPU; "
                f"loss {curve[0]:.4f} at first, {curve[-1]:.4f} at last, {validation:.4f} in validation"
            )
    gap = max(abs(one - other) for one, other in zip(*curves, strict=True))
    print(f"The largest difference in loss over {len(curves[0])} steps: {gap:.2g}")


if __name__ == "__main__":
    main()
