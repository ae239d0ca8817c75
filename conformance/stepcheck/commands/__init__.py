"""One module for each command of `stepcheck`."""
