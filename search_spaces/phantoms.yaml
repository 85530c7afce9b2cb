# 3D segmentation of made-up NIfTI volumes. Needs the imaging extra, and no download.
# For your own images, write `trainable: imaging`, and name your manifest in data.train.
name: phantoms
trainable: example_images.py:Phantoms
data:
  val: 0.2
  patch_size: 16
  patches_per_image: 4
  patch_sampler: label
  augment: [flip, noise]
model: {network: unet, filters: 8, depth: 3, norm: batch, hausdorff: true}
optimizer: {name: AdamW, lr: 1e-2}
lr_scheduler: cosine
trainer: {epochs: 6, batch_size: 4}
objective: {metric: val/dice}
search:
  budget: 4
  space:
    optimizer.lr: {loguniform: [2e-3, 3e-2]}
    model.loss: {choice: [dice_ce, dice_focal, tversky]}
