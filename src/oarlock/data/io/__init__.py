"""Finding files, and turning them into bytes: listing, decompression, encodings and filters."""
