"""Fixed functions in front of the model, computed once for each example."""
