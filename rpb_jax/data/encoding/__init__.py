"""From raw examples to what a model takes, fitted on rows that no bound uses."""
