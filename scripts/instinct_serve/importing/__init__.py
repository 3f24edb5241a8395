"""Read what someone runs today, without running any of it, and turn it into a stack file."""
