"""What the presets certify, what their ingredients buy, and which method to choose."""
