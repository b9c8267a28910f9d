"""SQL as text and as trees. The engine's JSON syntax tree does not leave this folder."""
