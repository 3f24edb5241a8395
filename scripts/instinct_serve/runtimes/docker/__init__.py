"""Docker, and Podman where it stands in."""
