"""The parts of scripts/continuity."""
