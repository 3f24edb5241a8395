"""Pure decisions: from a request and the facts to a Plan, and to the container of each of its ranks."""
