# Actors, a learner and an evaluator on a small control task. A reward of 200 is the most there is.
name: balance
trainable: balance.py:Balance
actors: {count: 2, sync_every: 2}
optimizer: {name: Adam, lr: 5e-3}
trainer: {steps: 200, batch_size: 32, val_batch_size: 200, validate_every: 20 steps}
objective: val/reward
search:
  budget: 4
  space:
    optimizer.lr: {loguniform: [3e-4, 3e-2]}
    model.discount: {uniform: [0.9, 0.995]}
