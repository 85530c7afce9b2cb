# The hippocampus in MRI (Medical Segmentation Decathlon, task 4; Vanderbilt University Medical Center; CC BY-SA 4.0).
#   orchestrate run hippocampus data.train=train.csv data.val=val.csv
# A manifest has the columns SubjectID, Channel_0 and Label. Needs the imaging extra.
name: hippocampus
trainable: imaging
data:
  normalise: zscore
  patch_size: [32, 48, 32]
model:
  network: unet
  filters: 16
  depth: 3
  norm: batch
  loss: dice_ce
  window: 64   # each volume is scored in one piece
optimizer: {name: AdamW, lr: 5e-3}
lr_scheduler: {name: cosine, warmup: 0.05}
trainer: {epochs: 10, batch_size: 2, validate_every: 2 epochs}
objective: {metric: val/dice}
resources: {cpus: 2}
search:
  budget: 6
  space:
    optimizer.lr: {loguniform: [2e-3, 1e-2]}
    optimizer.weight_decay: {loguniform: [1e-2, 2e-1]}
    model.network: {choice: [unet, resunet]}
    data.augment.affine: {choice: [0, 0.3]}
