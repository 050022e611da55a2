"""Add-ons that contribute a loss, a reward bonus or metrics to each update."""
