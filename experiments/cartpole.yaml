seed: 0
steps: 30000
exploration_steps: 6000 # Until only one action in twenty is random.
lr: 1e-3
discount: 0.99
batch_size: 64
capacity: 20000
target_every: 200
evaluate_every: 1000
width: 128

runmgr:
  best_metric: val_return
  best_mode: max
