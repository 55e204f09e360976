"""%%tensor: the line table and the diagnosis."""
