"""Tools that read or rewrite a whole program."""
