"""Runs the compiler's plans: loads the kernels, plans memory, links ops and starts the threads."""
