# A small GPT on bytes reads Grimm, then Austen, then Darwin, and is scored on all three throughout.
#   orchestrate run books data.path=FOLDER
# The folder holds grimm.txt, austen.txt and darwin.txt: books from Project Gutenberg, as UTF-8 text.
name: books
trainable: language_model
data: {sequence_length: 64, val: 0.02}
sources:
  grimm: {files: grimm.txt}
  austen: {files: austen.txt}
  darwin: {files: darwin.txt}
curriculum:
  - {duration: 400k tokens, data: grimm}
  - {duration: 400k tokens, data: austen}
  - {duration: 400k tokens, data: darwin}
model: {width: 96, layers: 2, heads: 3}
optimizer: {name: AdamW, lr: 5e-3}
lr_scheduler: {name: warmup, warmup: 30 steps}
trainer: {batch_size: 16, validate_every: 100 steps, clip_norm: 1}
search:  # how much of the earlier books to replay, and how gently to end; the first two stages are trained once
  space:
    curriculum.2.data.grimm: [0, 0.1, 0.5]
    curriculum.2.data.austen: [0, 0.1, 0.5]
    curriculum.2.lr: [1e-3, 5e-3]
