"""From a training step to a timeline of its memory, and the allocator's model that replays it."""
