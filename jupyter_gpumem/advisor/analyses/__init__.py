"""The questions that several rules ask of a snapshot and the source."""
