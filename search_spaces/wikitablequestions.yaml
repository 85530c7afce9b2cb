# Programs learned from questions and answers alone, on WikiTableQuestions (Pasupat and Liang 2015).
# The development set chooses the checkpoint. For a held-out score, add data.test=FOLDER/data/pristine-unseen-tables.tsv.
#   orchestrate run wikitablequestions data.path=FOLDER
name: wikitablequestions
trainable: table_qa
optimizer: {name: Adam, lr: 2e-3}
lr_scheduler: {name: cosine, warmup: 0.01}
trainer: {steps: 4000, batch_size: 32, clip_norm: 5, validate_every: 500 steps, log_every: 100 steps}
objective: {metric: val/accuracy}
search:
  budget: 4
  space:
    optimizer.lr: {loguniform: [1e-3, 4e-3]}
    model.dropout: {uniform: [0.1, 0.4]}
    model.consistency: {choice: [0, 1, 10]}
