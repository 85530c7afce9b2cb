# A curriculum that needs no download: a tiny GPT adds small numbers, then larger ones.
name: sums
trainable: sums.py:Sums
data: {val: 0.1}
sources:
  easy: {below: 10}
  hard: {below: 30}
curriculum:
  - {duration: 300 steps, data: easy}
  - {duration: 100 steps, data: {easy: 0.5, hard: 0.5}}
  - {duration: 200 steps, data: {easy: 0.1, hard: 0.9}, lr: 3e-3}
model: {width: 48, layers: 2, heads: 3}
optimizer: {name: AdamW, lr: 1e-2}
trainer: {batch_size: 32, validate_every: 100 steps, clip_norm: 1}
search:  # the first two stages are the same in every trial, so they are trained once
  space:
    curriculum.2.data.easy: [0, 0.1, 0.5]
    curriculum.2.duration: {choice: [100, 200], unit: steps}
