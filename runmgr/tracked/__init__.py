"""What runmgr knows by name: modules, optimizers, schedulers and changed hyperparameters."""
