"""Pure decisions about a stack: several services that are planned together."""
