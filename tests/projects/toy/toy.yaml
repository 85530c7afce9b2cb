trainable: toy.py:Steered
optimizer: {name: AdamW, lr: 1e-2}
trainer: {epochs: 3, batch_size: 8}
mlflow: {enabled: false}
