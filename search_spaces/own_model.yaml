# Your own model, in own_model.py. Try, in turn:
#   orchestrate check own_model.yaml
#   orchestrate run own_model.yaml --local
#   orchestrate sweep own_model.yaml
name: own_model
trainable: own_model.py:SmallCnn
data: {val: 0.2}
model: {channels: 16, dropout: 0.1}
optimizer: {name: AdamW, lr: 3e-3}
trainer: {epochs: 10, batch_size: 64}
objective: {metric: val/accuracy}
search:
  budget: 6  # as much training as this many whole runs
  space:
    optimizer.lr: {loguniform: [1e-3, 3e-2]}
    model.channels: {choice: [16, 32]}
    model.dropout: {uniform: [0, 0.5]}
