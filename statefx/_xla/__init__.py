"""All that reads or changes StableHLO or compiled text."""
