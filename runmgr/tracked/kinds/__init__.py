"""One class for each kind of object that can be tracked."""
