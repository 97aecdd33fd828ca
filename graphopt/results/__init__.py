"""What a run gives back: its figures, and the files that it saves."""
