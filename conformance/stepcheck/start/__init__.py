"""What `stepcheck init` writes into a repository."""
