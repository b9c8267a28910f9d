"""Changes of stored rows that keep every table exact: `erase`, and `load --replace`."""
