"""The machine under a run: devices, threads, the recorder, seeds, signals and the terminal."""
