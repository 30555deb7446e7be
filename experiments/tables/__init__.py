"""Certificates on real tables, beside scikit-learn with a hand-made hold-out."""
