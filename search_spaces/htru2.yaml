# Pulsar candidates (HTRU2; Lyon et al. 2016, UCI Machine Learning Repository, CC BY 4.0).
#   orchestrate sweep htru2 data.path=HTRU_2.csv
# The file needs a header row, with the label's column named "class".
name: htru2
trainable: tabular
data: {target: class, val: 0.2}
model: {hidden: [64, 64], dropout: 0.1}
optimizer: {name: AdamW, lr: 1e-3}
trainer: {epochs: 10, batch_size: 64}
objective: {metric: val/accuracy}
search:
  budget: 16
  space:
    optimizer.lr: {loguniform: [1e-4, 1e-1]}
    optimizer.weight_decay: {loguniform: [1e-6, 1e-1]}
    model.dropout: {uniform: [0, 0.5]}
