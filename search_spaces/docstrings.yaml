# Tells from a docstring which package of Python's library it is in. Needs the huggingface extra, and downloads 90 MB.
# For your own texts, write `trainable: text_classifier`, and name your table in data.path.
name: docstrings
trainable: example_texts.py:Packages
data: {text: docstring, target: package}
model: {name: sentence-transformers/all-MiniLM-L6-v2, lora: {rank: 8, alpha: 16}}
trainer: {epochs: 4}
objective: {metric: val/accuracy}
search:
  budget: 4
  space:
    optimizer.lr: {loguniform: [2e-4, 3e-3]}
    model.lora.rank: [4, 16]
    model.lora.alpha: [8, 32]
