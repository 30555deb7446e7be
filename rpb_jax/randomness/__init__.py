"""Keys and noise. Stored runs are measured again from them, so they belong to the format."""
