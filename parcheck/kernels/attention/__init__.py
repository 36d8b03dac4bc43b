"""Attention with the sequence split over ranks."""
