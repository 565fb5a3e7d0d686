seed: 7
lr: 0.25
runmgr:
  save_every: 2
  keep_last: 2
  best_metric: score
