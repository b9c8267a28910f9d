"""`backup` and `restore`: one moment of a warehouse, in a form that every target can write and read.

`repository.py` runs in the process that asked, which has the folder or the login to the bucket. `save.py` and
`restore.py` run in the warehouse's owner, and call it back.
"""
