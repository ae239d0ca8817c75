"""A run, round by round: one model read from the events, and the ways in which it is shown."""
