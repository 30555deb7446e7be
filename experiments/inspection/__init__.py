"""How often the inspection is right on real tables."""
