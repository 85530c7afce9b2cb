import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

from orchestration.integrations import TransformersCallback


def train(lr, epochs):
    set_seed(0)
    rows = [{"input_ids": ids, "labels": int(ids[0] < 10)} for ids in torch.randint(20, (96, 6))]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertForSequenceClassification(BertConfig(vocab_size=20, **sizes))
    arguments = TrainingArguments(
        output_dir="classifier", learning_rate=lr, num_train_epochs=epochs, eval_strategy="epoch", use_cpu=True
    )
    trainer = Trainer(
        model, arguments, train_dataset=rows[:64], eval_dataset=rows[64:], callbacks=[TransformersCallback()]
    )
    trainer.train()
    trainer.evaluate(rows[:8])
