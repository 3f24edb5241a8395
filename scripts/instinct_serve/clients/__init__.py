"""Point coding agents and other clients at an endpoint."""
