# Image classification of handwritten digits, as PNG files. Needs the imaging extra, and no download.
# For your own images, write `trainable: imaging`, and name your manifest in data.train.
name: digit_images
trainable: example_images.py:DigitImages
data: {val: 0.2, test: 0.1}
model: {network: resnet10, filters: 16}
optimizer: {name: AdamW, lr: 3e-3}
lr_scheduler: cosine
trainer: {epochs: 5, batch_size: 32}
objective: {metric: val/accuracy}
search:
  budget: 4
  space:
    optimizer.lr: {loguniform: [1e-3, 3e-2]}
    model.filters: {choice: [8, 16]}
