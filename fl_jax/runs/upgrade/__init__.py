"""Converts what older formats stored, so that the rest of the code sees today's alone.

Stored files are upgraded in memory as they are read, so a folder that cannot be written still
opens. A run that goes on writes its files anew, one whole file at a time. Each file states its own
version, so a kill between two of them loses nothing.
"""
