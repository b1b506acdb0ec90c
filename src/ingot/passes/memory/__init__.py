"""Gives values buffers, updates them in place, and lays the buffers out."""
