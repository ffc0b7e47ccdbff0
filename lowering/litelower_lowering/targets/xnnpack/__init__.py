"""What LiteRT's XNNPACK delegate takes, and what it takes but gets wrong."""
