"""Studies of streams: their validity, their certificates on MNIST, and their cost."""
