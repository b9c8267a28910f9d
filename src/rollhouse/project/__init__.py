"""A project: its settings, its schema files, and the Pipeline that they declare."""
