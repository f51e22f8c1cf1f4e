"""From scans to figures."""
