"""Deciding whether two outputs agree, and whether rounding explains it if they do not."""
