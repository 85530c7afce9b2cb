# Programs learned from made-up questions about made-up tables, and their answers alone. Needs no download.
name: table_questions
trainable: table_qa
data: {generate: 3000}
optimizer: {name: Adam, lr: 2e-3}
lr_scheduler: {name: cosine, warmup: 0.05}
trainer: {steps: 300, batch_size: 32, clip_norm: 5, validate_every: 100 steps, log_every: 50 steps}
objective: {metric: val/accuracy}
search:
  space:
    model.method: [mapo, mml]
    model.parser: [plain, sketch_first]
