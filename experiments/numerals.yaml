seed: 0
epochs: 8
lr: 5e-3
batch_size: 32
grad_clip: 1.0
width: 96

runmgr:
  entry: numerals.py:Numerals
  best_metric: val/exact
  best_mode: max
