"""All that there is to learn from a GPU, in one command and under ten minutes."""
