"""`--precision`: narrower numbers, for as much of a model as a budget of error allows."""
