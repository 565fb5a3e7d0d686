"""runmgr beside its peers, as ratios within one run. `scripts/benchmark` starts it."""
