"""One module for each command: its flags, a run() that returns the JSON result, and a show() that draws it."""
