# An MLP on scikit-learn's handwritten digits. Needs no download.
name: digits
trainable: digits
data: {val: 0.2, test: 0.1}
model: {hidden: [128], dropout: 0.1}
optimizer: {name: AdamW, lr: 3e-3}
trainer: {epochs: 20, batch_size: 64}
objective: {metric: val/accuracy}
search:
  budget: 10  # as much training as this many whole runs
  space:
    optimizer.lr: {loguniform: [1e-4, 1e-1]}
    model.dropout: {uniform: [0, 0.5]}
    model.hidden: {choice: [[128], [128, 128]]}
