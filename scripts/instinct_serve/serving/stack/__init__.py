"""The life of a stack: look at what runs, apply the steps, route, and take it down."""
