"""Reports as text, HTML and DOT."""
