"""The command-line interface. Commands import their dependencies lazily, so that `--help` is fast."""
