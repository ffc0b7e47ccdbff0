"""Other runtimes, which are predicted and never run: what each takes, and why not."""
