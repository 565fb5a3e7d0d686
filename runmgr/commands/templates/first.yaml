# Any keys you like; override them with `runmgr launch NAME lr=1e-3`.
seed: 0
epochs: 20
lr: 1e-2
batch_size: 64
model:
  width: 64

runmgr:
  save_every: 10m
  best_metric: val_loss
