seed: 0
text: null  # A UTF-8 file. By default, the reference pages that come with Python.
steps: 600
warmup: 30
eval_every: 100
lr: 4e-3
batch_size: 16
accumulate: 2
precision: auto  # float32, bfloat16 or float16; auto is float16 on an accelerator, else float32.
model:
  context: 64
  width: 96
  layers: 2
  heads: 4
  dropout: 0.05

runmgr:
  save_every: 5m
  best_metric: val_loss
  slurm:
    time: "1:00:00"
