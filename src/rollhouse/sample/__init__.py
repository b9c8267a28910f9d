"""Starting a project from a sample file. `start` has the steps in order."""
