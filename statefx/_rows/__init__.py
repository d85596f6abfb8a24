"""Finds the work on a batch that is row-wise, so that it can be done for some lanes only.

Work is row-wise if each lane's part of its result needs only that lane's part of its inputs. Read `layouts.py`, then
`rules.py`, `analysis.py` and `split.py`.
"""
