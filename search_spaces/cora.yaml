# Topics of papers in the Cora citation graph (Sen et al. 2008), on the public split of Yang et al. (2016).
#   orchestrate run cora data.path=cora.npz      the two-layer GCN of Kipf and Welling, over 10 seeds
#   orchestrate sweep cora data.path=cora.npz    APPNP (Gasteiger et al. 2019) with a consistency loss, each trial over 10 seeds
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
  trials: 4
  algorithm: random  # with no pruning, since the best settings learn slowly
  space:
    model.network: [appnp]
    model.hidden: [[32]]
    model.consistency: [1]
    trainer.epochs: [400]
    model.dropout: {uniform: [0.4, 0.6]}
    model.input_dropout: {uniform: [0.6, 0.8]}
    optimizer.lr: {loguniform: [1.5e-2, 3e-2]}
    optimizer.weight_decay: {loguniform: [3e-4, 6e-4]}
