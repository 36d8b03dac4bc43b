"""Layers with their weights split over ranks."""
