"""Reading other projects' checkpoints: one file per format."""
