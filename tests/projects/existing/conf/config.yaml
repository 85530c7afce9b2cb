defaults:
  - optimizer: sgd
  - _self_
epochs: 2
model:
  x: 8
