"""What a step can reach besides its model, and how each kind of it ends as it began."""
