"""Kernels for the CPU, and the passes that choose them. The Inductor backend brings these."""
