"""What is shown of results: the HTML page that `rpb_jax.report` writes, and tables for a terminal.

`subject.py` reads a directory, and `page.py` renders the templates. Those call `overview.py`,
`claim_bars.py` and `confusions.py` for the first screen, and `review.py` and `details.py` below it.
"""
