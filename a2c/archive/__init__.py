"""An archive of the places and the successes that a run has found, to start from and to imitate."""
