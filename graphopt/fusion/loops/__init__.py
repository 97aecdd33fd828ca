"""Step 5: the loop IR, and building it from a schedule."""
