"""From raw examples to what a model takes, fitted on rows that no bound uses.

`encoder.py` has the `Encoder` that users see. It holds one encoding, which `choosing.py` picks:
that of an array (`arrays.py`), of several arrays (`packed.py`) or of a table (`tables.py`). A
table's encoding has a `Feature` for each column.
"""
