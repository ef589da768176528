"""Tables with named columns: column roles, Arrow readers and table output."""
