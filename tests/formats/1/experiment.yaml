name: line
tags: {}
seed: 0
trainable: code/line.py:Line
data: {val: 0.2, test: 0.0, split_seed: 0, weighted_loss: false, balanced_sampling: false}
model: {}
sources: {}
curriculum: []
tasks: {order: uniform, temperature: 2.0, turn: null, memory: 1000000000, freeze: null, head_from: null}
optimizer:
  name: AdamW
  groups: []
optimizers: {}
lr_scheduler: null
trainer: {epochs: 1, steps: null, batch_size: 4, micro_batches: 1, shuffle: true, drop_last: false, 
    validate_every: 1 epochs, validate_first: false, val_batch_size: null, val_batches: null, log_every: 1 
    epochs, histograms_every: null, patience: null, min_delta: 0.0, clip_norm: null, clip_value: null, 
    precision: fp32, compile: false, loader_workers: 0, init: null, deterministic: false, resume_from: null, 
    pretrained: null}
checkpoint: {every: 600 seconds, keep: 5, numbered: null}
objective:
  metric: val/loss
  mode: min
  also: []
replicates: {seeds: 1, folds: 1, test_folds: 1, fuse: true}
inference: null
search:
  algorithm: grid
  scheduler: {}
  fuse: false
  share: true
  space:
    optimizer.lr:
      choice: [0.1, 0.2]
  start: []
  confirm: 0
  confirm_top: 3
resources: {workers: 1, cpus: 1.0, gpus: auto, retries: 3, timeout: 1800 seconds}
environment:
  pip: []
  env: []
  code: []
storage: runs
mlflow: {uri: null, enabled: false}
