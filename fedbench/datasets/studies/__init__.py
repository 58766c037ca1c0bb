"""Published multi-centre tables, a module each."""
