"""What the code was working on when memory ran out or peaked: shapes, models and the jobs of libraries."""
