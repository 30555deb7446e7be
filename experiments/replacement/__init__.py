"""Studies of `rpb compare`: its validity, the labels that it needs, and its cost."""
