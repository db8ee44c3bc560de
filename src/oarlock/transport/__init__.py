"""Calls between Oarlock's processes: a header and raw arrays over TCP or TLS, retried until a deadline."""
