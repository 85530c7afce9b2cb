"""CUDA graphs, and the check that a step is safe to capture in one."""
