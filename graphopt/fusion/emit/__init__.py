"""Step 6: the loop IR as C++, in all that the CPU and CUDA emitters have in common."""
