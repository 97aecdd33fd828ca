"""The policy for the CPU alone: products, convolutions and attention, in layouts of their own."""
