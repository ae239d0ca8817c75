"""The bugs that whoever tunes the search may read and run. Each module is one family."""
