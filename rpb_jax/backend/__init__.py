"""What makes it fast: the traced program, exact sampling, noise, kernels, devices, processes."""
