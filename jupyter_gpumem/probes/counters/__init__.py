"""What the system and the drivers count: RAM, its limits, whole cards and child processes."""
