"""What the commands do, as functions: each job has a module or a folder."""
