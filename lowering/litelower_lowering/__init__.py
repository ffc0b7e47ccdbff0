"""What nodes mean and how they run: operators, validation, rewrites and back ends."""
