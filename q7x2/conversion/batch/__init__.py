"""Running many conversions from one job file."""
