"""Attention, recurrent layers, normalization and losses."""
