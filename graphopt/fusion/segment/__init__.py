"""PassStep 1: which nodes become one kernel."""
