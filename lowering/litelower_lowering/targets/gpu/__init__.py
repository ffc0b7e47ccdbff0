"""What LiteRT's GPU delegate takes, and what it leaves on the CPU."""
