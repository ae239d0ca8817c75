"""Finding scenarios that break a rule, and making them small."""
