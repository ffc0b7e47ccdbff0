"""Every call into stock LiteRT, and the child processes that contain a crash."""
