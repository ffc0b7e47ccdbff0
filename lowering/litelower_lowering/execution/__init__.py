"""What every back end runs nodes with: partitions, runners and the tape that chains them."""
