name: sequences
trainable: tagger.py:Tagger
data: {path: sentences.txt, val: 0.25}
optimizer: {name: SGD, lr: 0.5, momentum: 0.9}
trainer: {epochs: 3, batch_size: 7}
mlflow: {enabled: false}
