# The hippocampus in MRI (Medical Segmentation Decathlon, task 4; Vanderbilt University Medical Center; CC BY-SA 4.0).
#   orchestrate run hippocampus data.train=train.csv data.val=val.csv
# A manifest has the columns SubjectID, Channel_0 and Label. Needs the imaging extra.
name: hippocampus
trainable: imaging
data:
  normalise: zscore
  patch_size: [32, 40, 32]
  augment: {flip: {prob: 1, axes: [0]}, affine: 0.4, scale: 0.3, shift: 0.3}   # left and right look alike
model:
  network: unet
  filters: 16
  depth: 4
  norm: batch
  loss: dice_ce
  window: 64   # each volume is scored in one piece
  mirror: [0]
optimizer: {name: trainables.imaging.muon.Muon, lr: 5e-3, weight_decay: 0.1}
lr_scheduler: {name: cosine, warmup: 0.03}
trainer: {epochs: 25, batch_size: 2, validate_every: 5 epochs}
objective: {metric: val/dice}
resources: {cpus: 2}
search:
  budget: 6
  space:
    optimizer.lr: {loguniform: [2e-3, 1e-2]}
    optimizer.weight_decay: {loguniform: [3e-2, 3e-1]}
    model.network: {choice: [unet, resunet]}
    data.augment.affine: {choice: [0.2, 0.4, 0.8]}
