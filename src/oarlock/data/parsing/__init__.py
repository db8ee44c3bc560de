"""From text and typed values to packed rows: the pieces that every format is built from."""
