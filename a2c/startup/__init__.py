"""From settings to a running trainer: `plan` checks, `build` makes, and `launch` leads."""
