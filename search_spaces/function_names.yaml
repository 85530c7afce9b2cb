# LoRA teaches a language model to name a Python function from its docstring. Needs the huggingface extra, and
# downloads 350 MB. For your own prompts, write `trainable: language_model`, and name your table in data.path.
name: function_names
trainable: example_texts.py:FunctionNames
data: {prompt: docstring, answer: name, answer_tokens: 16}
model: {name: distilbert/distilgpt2, lora: {rank: 8, alpha: 16}}
trainer: {epochs: 1, clip_norm: 1, validate_first: true}
search:
  budget: 4
  space:
    optimizer.lr: {loguniform: [2e-4, 3e-3]}
    model.lora.rank: [4, 16]
    model.lora.alpha: [8, 32]
