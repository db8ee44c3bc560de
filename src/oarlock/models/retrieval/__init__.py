"""Models that find the best ids of a catalogue for a row."""
