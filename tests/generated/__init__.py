"""Random pipelines, things that users do to them, and what the numbers must be afterwards.

`source.py` and `rollups.py` draw a pipeline, `edits.py` and `statements.py` what happens to it, and `questions.py`
requests to its dataset. `ledger.py` gives the right answers, `oracle.py` compares, and `case.py` runs one seed.
"""
