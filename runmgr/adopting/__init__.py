"""Scripts that know nothing of runmgr: finding their loops, Trainers, arguments and metrics."""
