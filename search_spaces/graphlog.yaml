# Relation prediction in five worlds of rules, with one representation and a composition for each. Needs no download.
#   orchestrate run graphlog
#   orchestrate run graphlog data.path=FOLDER      worlds in GraphLog's own layout
name: graphlog
trainable: graphlog
model: {representation: param, composition: egat, per_world: composition}
tasks: {order: uniform}
optimizer: {name: Adam, lr: 1e-2}
lr_scheduler: {name: cosine, warmup: 0.05}
trainer: {epochs: 3, batch_size: 32, clip_norm: 1}
objective: {metric: val/accuracy}
search:
  budget: 4
  space:
    optimizer.lr: {loguniform: [2e-3, 2e-2]}
    model.representation: {choice: [param, gcn, gat]}
    model.composition: {choice: [egat, rgcn]}
