"""What runs on a node: one task, from start to finish, with no Ray."""
