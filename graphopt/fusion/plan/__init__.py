"""Step 3: a program's stages, shared out among loop nests."""
