"""The command line. Commands import their machinery when run, to keep start-up short."""
