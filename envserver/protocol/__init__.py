"""What the processes say to each other: messages, specs and errors."""
