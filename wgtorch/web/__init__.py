"""Bundles for the browser: compiled plans, the player that replays them, and a demo page."""
