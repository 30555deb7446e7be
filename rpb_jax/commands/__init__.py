"""A file for each verb of `rpb`, with the Python function behind it. Start at `train.py`."""
