"""Finding, from the Pipeline alone, the SQL that gives wrong numbers after a second insert or a merge."""
