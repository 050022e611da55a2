"""From settings to a running trainer. Start with launch.py, which calls plan.py and build.py."""
