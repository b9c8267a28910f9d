"""Taking files exactly once, whether `load` names them or `run` follows them.

A file is known by its content, not by its name: the ledger has the fingerprint of each prefix that has been taken,
and a file that starts with one goes on from there. So growing, renaming, copying and compressing count nothing twice.
"""
