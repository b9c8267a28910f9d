"""Making the warehouse match the files, and proving its tables right."""
