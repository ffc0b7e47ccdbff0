"""Pictures, sounds, arrays and labels, read from files for a model."""
