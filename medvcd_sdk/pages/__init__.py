"""The parts that the offline pages share, so that a claim looks and reads the same on each."""
