# Topics of papers in the Cora citation graph (Sen et al. 2008), on the public split of Yang et al. (2016).
#   orchestrate run cora data.path=cora.npz      the two-layer GCN of Kipf and Welling, over 10 seeds
#   orchestrate sweep cora data.path=cora.npz
name: cora
trainable: graphs
data: {scaling: rows}
model: {network: gcn, hidden: [16], dropout: 0.5, input_dropout: 0.5}
optimizer:
  name: Adam
  lr: 1e-2
  weight_decay: 5e-4
  groups: [{match: output, weight_decay: 0}]
trainer: {epochs: 200, validate_every: 10 epochs, log_every: 10 epochs}
objective: {metric: val/accuracy}
replicates: {seeds: 10}
search:
  trials: 16
  algorithm: tpe
  scheduler: {name: asha, grace_period: 5}
  space:
    model.network: {choice: [gcn, appnp]}
    model.hidden: {choice: [[64]]}
    model.dropout: {uniform: [0.4, 0.8]}
    model.input_dropout: {uniform: [0.4, 0.8]}
    optimizer.lr: {loguniform: [5e-3, 3e-2]}
    optimizer.weight_decay: {loguniform: [2e-4, 5e-3]}
