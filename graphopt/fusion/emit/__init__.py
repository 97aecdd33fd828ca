"""Printing the loop IR as C++: all that the CPU and CUDA emitters have in common."""
