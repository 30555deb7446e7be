"""Studies of the bounds on problems whose true risk is known exactly."""
