# Fine-tunes an ImageNet ResNet-18 on handwritten digits. Needs the imaging extra, and downloads 47 MB.
# For your own images, write `trainable: imaging`, and name your manifest in data.train.
name: pretrained_digits
trainable: example_images.py:DigitImages
data: {val: 0.2}
model: {backbone: timm/resnet18.a1_in1k, input_size: 64}  # the digits are 8 x 8; by default they would be made 224 x 224
trainer: {epochs: 3, batch_size: 32}
objective: {metric: val/accuracy}
search:
  budget: 4
  space:
    model.freeze: [false, true]
    optimizer.lr: {loguniform: [1e-4, 1e-2]}
