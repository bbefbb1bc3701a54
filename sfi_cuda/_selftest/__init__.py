"""Checks the kernels against the reference, on the device that is about to use them."""
