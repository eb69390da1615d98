"""Where a trainer starts: `connect`, and the Client that opens pools and replays."""
