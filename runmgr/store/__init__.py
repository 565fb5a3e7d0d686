"""A run's folder: paths, manifests, commit, retention, the lease and the logs. No torch."""
