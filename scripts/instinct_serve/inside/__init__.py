"""Programs that run on a host or in a container. They need only the standard library."""
