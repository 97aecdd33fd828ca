"""What differs between two models, whatever their inner names and the order of their nodes."""
