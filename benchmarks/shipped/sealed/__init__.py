"""Every third bug of each family. Whoever tunes the search must neither read nor run them."""
