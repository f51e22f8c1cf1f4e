"""What happens while a cell runs: sampling, scans on its own thread, the early warning and the guard."""
