"""Real traffic through an engine: reading it, playing it, and what it cost."""
