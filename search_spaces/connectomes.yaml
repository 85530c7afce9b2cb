# The genotype of 32 mice from their diffusion connectomes (Wang et al. 2020, as distributed with graspologic).
#   orchestrate run connectomes data.path=FOLDER
# The folder holds participants.csv, and an edge list for each mouse. For other data, also set data.target.
name: connectomes
trainable: graphs
data: {target: genotype, weights: log, node_features: rows, val: 0.15}
model: {network: connectome, divide_by: deviation}
optimizer: {name: Adam, lr: 3e-3, weight_decay: 1e-3}
trainer: {epochs: 60, batch_size: 8, validate_every: 5 epochs, log_every: 5 epochs}
objective: {metric: val/loss}
replicates: {test_folds: 4}
search:
  trials: 8
  algorithm: random
  space:
    optimizer.lr: {loguniform: [1e-3, 1e-2]}
    model.dropout: {uniform: [0.1, 0.6]}
