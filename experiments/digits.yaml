seed: 0
epochs: 40
patience: 10  # Epochs without a better validation loss before it stops.
lr: 3e-3
batch_size: 32
workers: 2
model:
  width: 32
  dropout: 0.2

runmgr:
  save_every: 200
  best_metric: val_loss
