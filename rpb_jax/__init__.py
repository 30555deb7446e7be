"""Train a classifier and certify its true error with Recursive PAC-Bayes."""
