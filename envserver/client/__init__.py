"""The trainer's side: Client and Pool, over local and remote links."""
