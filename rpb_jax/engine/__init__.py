"""The steps of a run, each a function of what the one before gave.

    inputs ▶ setup ▶ fitting ▶ measuring

`commands/train.py` calls them in this order. A stream's steps are in the package `streaming`.
"""
