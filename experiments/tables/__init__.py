"""Certificates on real tables, beside CatBoost and scikit-learn with a hand-made hold-out."""
