# Mutagenicity of 188 molecules (MUTAG; Debnath et al. 1991, in the text format of TUDataset).
#   orchestrate run mutag data.path=MUTAG
# Each of 10 test folds is scored by a model that was chosen on other molecules.
name: mutag
trainable: graphs
data: {val: 0.15}
model: {network: gin, hidden: [32, 32, 32], norm: batch, pool: sum, dropout: 0.5}
optimizer: {name: Adam, lr: 1e-2}
lr_scheduler: {name: CosineAnnealingLR}
trainer: {epochs: 100, batch_size: 32, validate_every: 10 epochs, log_every: 10 epochs}
objective: {metric: val/loss}
replicates: {test_folds: 10}
search:
  trials: 8
  algorithm: random
  space:
    optimizer.lr: {loguniform: [2e-3, 2e-2]}
    model.dropout: {uniform: [0, 0.5]}
