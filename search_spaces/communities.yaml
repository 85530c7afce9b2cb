# Finds the communities of a random graph from a few labelled nodes. Needs no download.
name: communities
trainable: communities.py:Communities
data: {nodes: 600, communities: 4, val: 0.3, test: 0.5}
model: {network: gcn, hidden: [32], dropout: 0.5}
optimizer: {name: Adam, lr: 1e-2, weight_decay: 5e-4}
trainer: {epochs: 100, validate_every: 10 epochs, log_every: 10 epochs}
objective: {metric: val/accuracy}
inference: {every: 50 epochs, embeddings: embedding}
search:
  budget: 8
  space:
    model.network: {choice: [gcn, sage]}
    model.dropout: {uniform: [0, 0.7]}
    optimizer.lr: {loguniform: [1e-3, 1e-1]}
