"""Calls between Oarlock's processes: JSON and raw arrays over gRPC, retried until a deadline."""
