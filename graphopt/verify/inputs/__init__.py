"""The inputs of a check: those that the user gives, and those that are made up."""
