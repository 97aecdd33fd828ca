"""Skipping the rows of a padded batch that no output depends on, in the CPU's kernels."""
