"""A job's data: which files, which columns, and the defaults that follow from them."""
