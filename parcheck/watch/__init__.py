"""Sees every collective. `recorder` runs on the ranks; `monitor` reads their logs without torch."""
