"""Models: their specs, how they load, and how they run."""
